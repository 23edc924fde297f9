#include "train/curves.h"

#include <cmath>

#include "train/metrics.h"

namespace headwise::train {
namespace {

/// With the band from the least of `points` to the most.
charts::Point mean_of(const std::vector<charts::Point>& points) {
  charts::Point mean{0, 0, INFINITY, -INFINITY};
  for (const charts::Point& point : points) {
    mean.x += point.x / static_cast<double>(points.size());
    mean.y += point.y / static_cast<double>(points.size());
    mean.low = std::min(mean.low, point.y);
    mean.high = std::max(mean.high, point.y);
  }
  return mean;
}

}  // namespace

std::vector<charts::Point> mean_points(std::span<const History> runs, const std::string& figure,
                                       const std::string& along, std::int64_t most_points) {
  std::map<std::int64_t, std::vector<charts::Point>> by_step;
  for (const History& history : runs) {
    for (const StepReport& report : history) {
      if (const double y = figure_of(report, figure).value_or(NAN); std::isfinite(y)) {
        by_step[report.step].push_back({figure_of(report, along).value_or(NAN), y});
      }
    }
  }
  std::erase_if(by_step, [&](const auto& entry) { return entry.second.size() != runs.size(); });
  std::vector<charts::Point> points;
  const std::int64_t stretch = (std::ssize(by_step) + most_points - 1) / most_points;
  for (auto next = by_step.begin(); next != by_step.end();) {
    std::vector<std::vector<charts::Point>> of_each_run(runs.size());
    for (std::int64_t i = 0; i < stretch && next != by_step.end(); ++i, ++next) {
      for (std::size_t run = 0; run < runs.size(); ++run) {
        of_each_run[run].push_back(next->second[run]);
      }
    }
    std::vector<charts::Point> means;
    std::ranges::transform(of_each_run, std::back_inserter(means), mean_of);
    points.push_back(mean_of(means));
  }
  return points;
}

std::string note_on(std::size_t seeds) {
  return seeds > 1 ? c10::str("The mean and the range of ", seeds, " seeds") : "";
}

std::string loss_chart(const History& history) {
  constexpr std::int64_t kMostPoints = 500;
  return charts::to_svg(charts::LineChart{
      "Loss",
      "step",
      "loss",
      {{"training", mean_points({&history, 1}, "loss", "step", kMostPoints)},
       {"held out", mean_points({&history, 1}, "val_loss", "step", kMostPoints)}}});
}

}  // namespace headwise::train
