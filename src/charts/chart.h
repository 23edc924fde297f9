// Small charts as self-contained SVG.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace headwise::charts {

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points;
};

struct LineChart {
  std::string title;
  std::string x_label;
  std::string y_label;
  std::vector<Series> series;
  /// Logarithmic axes, which leave out points that are not positive.
  bool log_x = false;
  bool log_y = false;
};

struct BarChart {
  std::string title;
  std::string value_label;
  std::vector<std::string> series;
  /// A label, and a value for each of the series that it has.
  std::vector<std::pair<std::string, std::vector<double>>> rows;
};

std::string to_svg(const LineChart& chart);
std::string to_svg(const BarChart& chart);

}  // namespace headwise::charts
