#include "charts/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <sstream>

namespace headwise::charts {
namespace {

constexpr double kLeastWidth = 860;
constexpr double kPlotTop = 46;
constexpr double kPlotRight = 620;  // the legend is beyond it
constexpr double kRoomBelow = 54;
constexpr double kLegendText = kPlotRight + 76;
constexpr double kLegendRow = 22;
constexpr double kLetterWidth = 8;  // generous for the text's size, and scaled for the title's

/// Okabe and Ito's colours, which stay distinct for colour-blind readers.
const char* colour_of(std::size_t series) {
  constexpr std::array kColours{"#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"};
  return kColours[series % kColours.size()];
}

std::string short_number(double value) {
  std::ostringstream text;
  text.precision(std::abs(value) < 1000 ? 3 : 9);
  text << (std::abs(value) < 1000 ? value : std::round(value));
  return text.str();
}

double width_of(const std::string& words) {
  return kLetterWidth * static_cast<double>(words.size() + 2);
}

class Canvas {
 public:
  /// It is wide and high enough for the title, and for a legend of these names. Its left edge is at
  /// `left`, which is negative where labels need more room.
  Canvas(double plot_bottom, const std::string& title, const std::vector<std::string>& names,
         double left = 0) {
    double width = std::max(kLeastWidth, width_of(title) * 16 / 13);
    for (const std::string& name : names) {
      width = std::max(width, kLegendText + width_of(name));
    }
    const double height = std::max(plot_bottom + kRoomBelow, legend_top(names.size()));
    svg_.imbue(std::locale::classic());
    svg_.precision(5);
    svg_ << R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox=")" << left << " 0 " << width - left
         << ' ' << height << R"(" font-family="sans-serif" font-size="13" fill="#222">)" << '\n';
    box(left, 0, width - left, height, "#fff");
    text(width / 2, 24, title, R"(text-anchor="middle" font-size="16")");
    for (std::size_t i = 0; i < names.size(); ++i) {
      text(kLegendText, legend_top(i) + 11, names[i]);
    }
  }

  void text(double x, double y, const std::string& words, const char* attributes = "") {
    svg_ << R"(<text x=")" << x << R"(" y=")" << y << "\" " << attributes << '>';
    for (const char c : words) {
      c == '<' || c == '>' || c == '&' ? svg_ << "&#" << int{c} << ';' : svg_ << c;
    }
    svg_ << "</text>\n";
  }

  void box(double x, double y, double width, double height, const char* colour) {
    svg_ << R"(<rect x=")" << x << R"(" y=")" << y << R"(" width=")" << width << R"(" height=")"
         << height << R"(" fill=")" << colour << "\"/>\n";
  }

  /// Each of `count` curves has shorter dashes and smaller markers than the one before, so that
  /// where they coincide, none hides another.
  void curve(const std::vector<std::pair<double, double>>& points, std::size_t series,
             std::size_t count) {
    constexpr std::size_t kMostMarkers = 40;
    constexpr double kDashPeriod = 18;
    const double size = 1 - 0.7 * static_cast<double>(series) /
                                static_cast<double>(std::max<std::size_t>(count - 1, 2));
    const auto start_stroke = [&](const char* element) {
      svg_ << '<' << element << R"( fill="none" stroke-width="2" stroke=")" << colour_of(series)
           << R"(" stroke-dasharray=")" << kDashPeriod * size << ' ' << kDashPeriod * (1 - size)
           << '"';
    };
    start_stroke("polyline");
    svg_ << R"( points=")";
    for (const auto& [x, y] : points) {
      svg_ << x << ',' << y << ' ';
    }
    svg_ << "\"/>\n";
    start_stroke("path");
    svg_ << R"( d="M)" << kPlotRight + 30 << ' ' << legend_top(series) + 6 << 'h' << 2 * kDashPeriod
         << "\"/>\n";
    const double marker = 9 * size;
    for (std::size_t i = 0; points.size() <= kMostMarkers && i < points.size(); ++i) {
      box(points[i].first - marker / 2, points[i].second - marker / 2, marker, marker,
          colour_of(series));
    }
  }

  void swatch(std::size_t series) {
    box(kLegendText - 18, legend_top(series), 12, 12, colour_of(series));
  }

  std::string finish() { return svg_.str() + "</svg>\n"; }

 private:
  static double legend_top(std::size_t series) {
    return kPlotTop + kLegendRow * static_cast<double>(series);
  }

  std::ostringstream svg_;
};

/// Maps values onto the pixels from `start` to `end`.
class Axis {
 public:
  Axis(double start, double end, bool log) : start_(start), end_(end), log_(log) {}

  bool shows(double value) const { return std::isfinite(scaled(value)); }
  void include(double value) {
    least_ = std::min(least_, scaled(value));
    most_ = std::max(most_, scaled(value));
  }
  double pixel(double value) const {
    const double share = most_ > least_ ? (scaled(value) - least_) / (most_ - least_) : 0.5;
    return start_ + (end_ - start_) * share;
  }

  /// Up to eight round values in the range: powers of two, or steps of 1, 2 or 5.
  std::vector<double> ticks() const {
    if (!(most_ > least_)) {
      return most_ == least_ ? std::vector{unscaled(most_)} : std::vector<double>{};
    }
    const double rough = (most_ - least_) / 7;
    const double unit = std::pow(10, std::floor(std::log10(rough)));
    const std::array<double, 3> factors{2, 5, 10};
    const double times = *std::lower_bound(factors.begin(), factors.end() - 1, rough / unit);
    const double step = log_ && most_ - least_ >= 2 ? std::ceil(rough) : times * unit;
    std::vector<double> values;
    const double first = std::ceil(least_ / step);
    for (int i = 0; i < 9 && (first + i) * step <= most_; ++i) {
      values.push_back(unscaled((first + i) * step));
    }
    return values;
  }

 private:
  double scaled(double value) const { return log_ ? std::log2(value) : value; }
  double unscaled(double value) const { return log_ ? std::exp2(value) : value; }

  double start_;
  double end_;
  bool log_;
  double least_ = std::numeric_limits<double>::infinity();
  double most_ = -std::numeric_limits<double>::infinity();
};

void draw_horizontal_axis(Canvas& canvas, const Axis& axis, double left, double bottom,
                          const std::string& label) {
  for (const double tick : axis.ticks()) {
    canvas.box(axis.pixel(tick), kPlotTop, 1, bottom - kPlotTop, "#ddd");
    canvas.text(axis.pixel(tick), bottom + 18, short_number(tick), R"(text-anchor="middle")");
  }
  canvas.text((left + kPlotRight) / 2, bottom + 42, label, R"(text-anchor="middle")");
}

}  // namespace

std::string to_svg(const LineChart& chart) {
  constexpr double kLeft = 80;
  constexpr double kBottom = 390;
  Axis across(kLeft, kPlotRight, chart.log_x);
  Axis up(kBottom, kPlotTop, chart.log_y);
  std::vector<Series> shown = chart.series;
  std::vector<std::string> names;
  for (Series& series : shown) {
    names.push_back(series.name);
    std::erase_if(series.points, [&](const auto& point) {
      return !across.shows(point.first) || !up.shows(point.second);
    });
    for (const auto& [x, y] : series.points) {
      across.include(x);
      up.include(y);
    }
  }

  Canvas canvas(kBottom, chart.title, names);
  draw_horizontal_axis(canvas, across, kLeft, kBottom, chart.x_label);
  for (const double tick : up.ticks()) {
    canvas.box(kLeft, up.pixel(tick), kPlotRight - kLeft, 1, "#ddd");
    canvas.text(kLeft - 8, up.pixel(tick) + 4, short_number(tick), R"(text-anchor="end")");
  }
  canvas.text(-(kPlotTop + kBottom) / 2, 18, chart.y_label,
              R"svg(text-anchor="middle" transform="rotate(-90)")svg");
  for (std::size_t i = 0; i < shown.size(); ++i) {
    for (auto& [x, y] : shown[i].points) {
      x = across.pixel(x);
      y = up.pixel(y);
    }
    canvas.curve(shown[i].points, i, shown.size());
  }
  return canvas.finish();
}

std::string to_svg(const BarChart& chart) {
  constexpr double kLeft = 220;
  constexpr double kBar = 13;
  const double row_height = kBar * static_cast<double>(chart.series.size()) + 8;
  const double bottom = kPlotTop + row_height * static_cast<double>(chart.rows.size());
  Axis across(kLeft, kPlotRight, /*log=*/false);
  across.include(0);
  double left_edge = 0;
  for (const auto& [label, values] : chart.rows) {
    left_edge = std::min(left_edge, kLeft - width_of(label));
    for (const double value : values) {
      across.include(1.05 * value);  // with room for its label
    }
  }

  Canvas canvas(bottom, chart.title, chart.series, left_edge);
  draw_horizontal_axis(canvas, across, kLeft, bottom, chart.value_label);
  double top = kPlotTop;
  for (const auto& [label, values] : chart.rows) {
    canvas.text(kLeft - 8, top + row_height / 2 + 4, label, R"(text-anchor="end")");
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double y = top + 4 + kBar * static_cast<double>(i);
      canvas.box(kLeft, y, across.pixel(values[i]) - kLeft, kBar - 1, colour_of(i));
      canvas.text(across.pixel(values[i]) + 4, y + 10, short_number(values[i]),
                  R"(font-size="11")");
    }
    top += row_height;
  }
  for (std::size_t i = 0; i < chart.series.size(); ++i) {
    canvas.swatch(i);
  }
  return canvas.finish();
}

}  // namespace headwise::charts
