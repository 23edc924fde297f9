// Small charts as self-contained SVG. Their text is UTF-8.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace headwise::charts {

struct Point {
  double x;
  double y;
  /// The band around it.
  double low = y;
  double high = y;
};

struct Series {
  std::string name;
  std::vector<Point> points;
  bool is_faint = false;  // so that the others stand out
};

/// The last two leave out what is not positive. `Doubling` has its ticks at powers of two.
enum class Scale : std::uint8_t { Linear, Log, Doubling };

struct LineChart {
  std::string title;
  std::string x_label;
  std::string y_label;
  std::vector<Series> series;
  Scale x_scale = Scale::Linear;
  Scale y_scale = Scale::Linear;
  std::string note;  // under the title
};

struct BarChart {
  struct Bar {
    double value;
    double spread = 0;  // to either side
  };
  struct Row {
    std::string label;
    std::vector<Bar> bars;  // one for each of the series that it has
    bool is_faint = false;
  };

  std::string title;
  std::string value_label;
  std::vector<std::string> series;
  std::vector<Row> rows;
  std::string note;
};

/// Attention weights.
struct HeatMap {
  std::string title;
  std::vector<std::string> queries;
  std::vector<std::string> keys;
  std::vector<float> weights;  // [queries,keys]
  std::string note;
};

std::string to_svg(const LineChart& chart);
std::string to_svg(const BarChart& chart);
std::string to_svg(const HeatMap& map);

}  // namespace headwise::charts
