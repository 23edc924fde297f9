#include <cmath>

#include "charts/canvas.h"
#include "charts/chart.h"

namespace headwise::charts {

std::string to_svg(const HeatMap& map) {
  constexpr const char* kInk = "#08306b";
  constexpr double kLongestSide = 640;
  constexpr double kLabelHeight = 14;
  constexpr float kFaintest = 0.004F;  // below it a cell would look white
  const auto room_for = [](const std::vector<std::string>& labels) {
    return 24 + Canvas::width_of(std::ranges::max(labels, {}, Canvas::width_of));
  };
  const auto rows = static_cast<double>(map.queries.size());
  const auto columns = static_cast<double>(map.keys.size());
  const double cell = std::min(kLongestSide / std::max(rows, columns), 40.0);
  const auto labels_apart = static_cast<std::size_t>(std::ceil(kLabelHeight / cell));
  const double left = room_for(map.queries);
  const double right = left + cell * columns;
  const double bottom = Canvas::kTop + cell * rows;
  const double height = std::max(bottom + room_for(map.keys) + 8, Canvas::kTop + 200);
  const auto x_of = [&](std::size_t key) { return left + cell * static_cast<double>(key); };
  const auto y_of = [&](std::size_t row) { return Canvas::kTop + cell * static_cast<double>(row); };

  Canvas canvas(0, right + 90, height, map.title, map.note);
  for (std::size_t i = 0; i < map.weights.size(); ++i) {
    if (map.weights[i] >= kFaintest) {
      canvas.box(x_of(i % map.keys.size()), y_of(i / map.keys.size()), cell, cell, kInk,
                 map.weights[i]);
    }
  }
  canvas.add("path", R"(fill="none" stroke="#999" d="M)", left, ' ', Canvas::kTop, 'H', right, 'V',
             bottom, 'H', left, R"(z")");
  for (std::size_t i = 0; i < map.queries.size(); i += labels_apart) {
    canvas.text(left - 6, y_of(i) + cell / 2 + 4, map.queries[i], R"(text-anchor="end")");
  }
  for (std::size_t i = 0; i < map.keys.size(); i += labels_apart) {
    const double x = x_of(i) + cell / 2;
    Canvas::width_of(map.keys[i]) > Canvas::width_of("m")
        ? canvas.upright_text(x + 4, bottom + 6, map.keys[i], "end")
        : canvas.text(x, bottom + 16, map.keys[i], R"(text-anchor="middle")");
  }
  canvas.upright_text(18, (Canvas::kTop + bottom) / 2, "query", "middle");
  canvas.text((left + right) / 2, bottom + room_for(map.keys) - 6, "key",
              R"(text-anchor="middle")");
  canvas.text(right + 20, Canvas::kTop + 10, "weight");
  double y = Canvas::kTop;
  for (const auto& [label, weight] :
       {std::pair{"1", 1.0}, {"0.5", 0.5}, {"0.25", 0.25}, {"0.1", 0.1}}) {
    y += 22;
    canvas.box(right + 20, y, 18, 18, kInk, weight);
    canvas.text(right + 44, y + 14, label);
  }
  return canvas.finish();
}

}  // namespace headwise::charts
