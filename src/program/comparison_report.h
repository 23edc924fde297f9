// The results of `headwise compare`, as tables, JSON and a chart.
#pragma once

#include <string>
#include <vector>

#include "program/bench/comparison.h"

namespace headwise::program {

struct ComparisonReport {
  struct Point {
    bench::ModuleCase problem;
    std::vector<bench::ContenderResult> results;
  };

  std::string sweep;  // "heads", "length", or empty for a single point
  std::vector<Point> points;
  std::vector<std::vector<double>> losses;  // for each contender, if they were trained
  double tolerance = 0;

  /// The contenders that differ from float64 by more than the tolerance, at any point.
  std::vector<std::string> disagreeing() const;

  void print_tables() const;
  std::string json() const;
  std::string svg() const;
};

}  // namespace headwise::program
