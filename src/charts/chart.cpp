#include "charts/chart.h"

#include "charts/axis.h"
#include "charts/canvas.h"

namespace headwise::charts {
namespace {

constexpr double kPlotTop = Canvas::kTop;
constexpr double kPlotRight = 620;  // the legend is beyond it
constexpr double kLegendText = kPlotRight + 76;
constexpr double kFaint = 0.35;

/// Dashes and markers tell curves apart without colour, and where they coincide.
struct Style {
  const char* colour;
  const char* dashes;
  const char* marker;  // a path from its centre
};

/// The colours are Okabe and Ito's, which stay distinct for colour-blind readers, with grey for
/// their yellow.
Style style_of(std::size_t series) {
  constexpr std::array<Style, 8> kStyles{{{"#0072b2", "none", "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0"},
                                          {"#e69f00", "10 4", "m-4-4h8v8h-8z"},
                                          {"#009e73", "2 3", "m0-5l5 9h-10z"},
                                          {"#cc79a7", "10 3 2 3", "m0-6l5 6l-5 6l-5-6z"},
                                          {"#56b4e9", "5 5", "m0 5l5-9h-10z"},
                                          {"#d55e00", "16 4", "m-4-4l8 8m0-8l-8 8"},
                                          {"#000000", "2 7", "m-6 0h12m-6-6v12"},
                                          {"#777777", "8 3 2 3 2 3", "m-5-4l10 8v-8l-10 8z"}}};
  Style style = kStyles[series % kStyles.size()];
  style.marker = kStyles[(series + series / kStyles.size()) % kStyles.size()].marker;
  return style;
}

std::string number(double value, int digits = 9) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(digits);
  text << value + 0.0;  // which is never -0
  return text.str();
}

double legend_middle(std::size_t series) { return kPlotTop + 6 + 22 * static_cast<double>(series); }

/// With room for a plot down to `bottom`, and the text of its legend.
Canvas canvas_for(const std::string& title, const std::string& note,
                  const std::vector<std::string>& names, double bottom, double left = 0) {
  double right = kLegendText + 60;
  for (const std::string& name : names) {
    right = std::max(right, kLegendText + Canvas::width_of(name));
  }
  Canvas canvas(left, right, std::max(bottom + 54, legend_middle(names.size())), title, note);
  for (std::size_t i = 0; i < names.size(); ++i) {
    canvas.text(kLegendText, legend_middle(i) + 5, names[i]);
  }
  return canvas;
}

void draw_horizontal_axis(Canvas& canvas, const Axis& axis, double left, double bottom,
                          const std::string& label) {
  for (const double tick : axis.ticks()) {
    canvas.box(axis.pixel(tick), kPlotTop, 1, bottom - kPlotTop, "#ddd");
    canvas.text(axis.pixel(tick), bottom + 18, number(tick), R"(text-anchor="middle")");
  }
  canvas.text((left + kPlotRight) / 2, bottom + 42, label, R"(text-anchor="middle")");
}

/// `series` is in pixels, and is the `index`-th of its chart.
void draw_curve(Canvas& canvas, const Series& series, std::size_t index) {
  constexpr std::size_t kMostMarkers = 10;
  const Style style = style_of(index);
  const double opacity = series.is_faint ? kFaint : 1;
  const auto pair = [](double x, double y) { return number(x, 5) + ',' + number(y, 5) + ' '; };
  const auto stroke = [&](const char* element, const char* fill, const char* dashes,
                          const std::string& shape) {
    canvas.add(element, R"(fill=")", fill, R"(" stroke-width="2" stroke=")", style.colour,
               R"(" stroke-dasharray=")", dashes, R"(" opacity=")", opacity, "\" ", shape, '"');
  };
  const auto marker = [&](double x, double y) {
    stroke("path", "#fff", "none", "d=\"M" + pair(x, y) + style.marker);
  };
  std::string line;
  std::string band;
  for (const Point& point : series.points) {
    line += pair(point.x, point.y);
    band.insert(0, pair(point.x, point.low)).append(pair(point.x, point.high));
  }
  if (std::ranges::any_of(series.points, [](const Point& p) { return p.low != p.high; })) {
    canvas.add("polygon", R"(fill=")", style.colour, R"(" opacity=")", 0.18 * opacity,
               R"(" points=")", band, '"');
  }
  stroke("polyline", "none", style.dashes, "points=\"" + line);
  const std::size_t apart = 1 + (std::max<std::size_t>(series.points.size(), 1) - 1) / kMostMarkers;
  for (std::size_t i = (index + index * 3 % 8 * apart / 8) % apart; i < series.points.size();
       i += apart) {
    marker(series.points[i].x, series.points[i].y);
  }
  stroke("path", "none", style.dashes,
         "d=\"M" + pair(kPlotRight + 20, legend_middle(index)) + "h50");
  marker(kPlotRight + 45, legend_middle(index));
}

}  // namespace

std::string to_svg(const LineChart& chart) {
  constexpr double kLeft = 80;
  constexpr double kBottom = 406;
  Axis across(kLeft, kPlotRight, chart.x_scale);
  Axis up(kBottom, kPlotTop, chart.y_scale);
  std::vector<Series> shown = chart.series;
  std::vector<std::string> names;
  for (Series& series : shown) {
    names.push_back(series.name);
    std::erase_if(series.points,
                  [&](const Point& p) { return !across.shows(p.x) || !up.shows(p.y); });
    for (Point& point : series.points) {
      across.include(point.x);
      for (double* end : {&point.low, &point.high}) {
        *end = up.shows(*end) ? *end : point.y;
        up.include(*end);
      }
    }
  }
  up.round_outwards();

  Canvas canvas = canvas_for(chart.title, chart.note, names, kBottom);
  draw_horizontal_axis(canvas, across, kLeft, kBottom, chart.x_label);
  for (const double tick : up.ticks()) {
    canvas.box(kLeft, up.pixel(tick), kPlotRight - kLeft, 1, "#ddd");
    canvas.text(kLeft - 8, up.pixel(tick) + 4, number(tick), R"(text-anchor="end")");
  }
  canvas.upright_text(18, (kPlotTop + kBottom) / 2, chart.y_label, "middle");
  for (std::size_t i = 0; i < shown.size(); ++i) {
    for (Point& p : shown[i].points) {
      p = {across.pixel(p.x), up.pixel(p.y), up.pixel(p.low), up.pixel(p.high)};
    }
    draw_curve(canvas, shown[i], i);
  }
  return canvas.finish();
}

std::string to_svg(const BarChart& chart) {
  constexpr double kLeft = 220;
  constexpr double kBar = 13;
  const double row_height = kBar * static_cast<double>(chart.series.size()) + 8;
  const double bottom = kPlotTop + row_height * static_cast<double>(chart.rows.size());
  Axis across(kLeft, kPlotRight, Scale::Linear);
  across.include(0);
  double left_edge = 0;
  for (const BarChart::Row& row : chart.rows) {
    left_edge = std::min(left_edge, kLeft - Canvas::width_of(row.label));
    for (const auto& [value, spread] : row.bars) {
      across.include(1.05 * (value + spread));  // with room for its label
    }
  }

  Canvas canvas = canvas_for(chart.title, chart.note, chart.series, bottom, left_edge);
  draw_horizontal_axis(canvas, across, kLeft, bottom, chart.value_label);
  double top = kPlotTop;
  for (const auto& [label, bars, is_faint] : chart.rows) {
    canvas.text(kLeft - 8, top + row_height / 2 + 4, label,
                is_faint ? R"(text-anchor="end" fill="#777")" : R"(text-anchor="end")");
    for (std::size_t i = 0; i < bars.size(); ++i) {
      const auto [value, spread] = bars[i];
      const double y = top + 4 + kBar * static_cast<double>(i);
      const double start = across.pixel(value - spread);
      const double end = across.pixel(value + spread);
      canvas.box(kLeft, y, across.pixel(value) - kLeft, kBar - 1, style_of(i).colour,
                 is_faint ? kFaint : 1);
      canvas.box(start, y + 5, end - start, 2, "#222");
      canvas.text(end + 4, y + 10, value < 999 ? number(value, 3) : number(std::round(value)),
                  R"(font-size="11")");
    }
    top += row_height;
  }
  for (std::size_t i = 0; i < chart.series.size(); ++i) {
    canvas.box(kLegendText - 18, legend_middle(i) - 6, 12, 12, style_of(i).colour);
  }
  return canvas.finish();
}

}  // namespace headwise::charts
