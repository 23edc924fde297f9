// The results of a sweep, as JSON and as a chart.
#include <cmath>
#include <numeric>

#include "experiments/sweep.h"
#include "recipe/fields.h"
#include "train/curves.h"

namespace headwise::experiments {
namespace {

using OrderedJson = nlohmann::ordered_json;

constexpr std::array kMeasures{"loss", "accuracy", "seconds"};

/// A run's last held-out loss and accuracy and its training time, as far as it has them.
OrderedJson measures_of(const Combination::Run& run) {
  OrderedJson measures{
      {"seed", run.seed}, {"directory", run.directory}, {"diverged", run.history.empty()}};
  if (run.history.empty()) {
    return measures;
  }
  const StepReport& last = run.history.back();
  if (const auto& evaluation = last.evaluation) {
    measures["loss"] = evaluation->loss;
    if (evaluation->accuracy) {
      measures["accuracy"] = *evaluation->accuracy;
    }
  }
  measures["seconds"] = last.seconds;
  return measures;
}

/// The spread is the sample standard deviation, which one value does not have.
OrderedJson mean_and_spread(const std::vector<double>& values) {
  const double mean =
      std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
  double squares = 0;
  for (const double value : values) {
    squares += (value - mean) * (value - mean);
  }
  const auto freedom = static_cast<double>(values.size() - 1);
  return {{"mean", mean},
          {"spread", freedom > 0 ? OrderedJson(std::sqrt(squares / freedom)) : OrderedJson()}};
}

/// Of the runs that did not diverge.
charts::Series mean_curve(const Combination& combination, const std::string& figure) {
  std::vector<train::History> histories;
  for (const Combination::Run& run : combination.runs) {
    if (!run.history.empty()) {
      histories.push_back(run.history);
    }
  }
  return {combination.name(), train::mean_points(histories, figure, "step", /*most_points=*/100)};
}

}  // namespace

std::string Combination::name() const {
  std::vector<std::string> parts;
  for (const auto& [key, value] : settings) {
    parts.push_back(c10::str(key, "=", value));
  }
  return c10::Join(",", parts);
}

OrderedJson Combination::summary() const {
  OrderedJson summary;
  for (const auto& [key, value] : settings) {
    summary["settings"][key] = recipe::typed_value(value);
  }
  std::vector<OrderedJson> each;
  std::ranges::transform(runs, std::back_inserter(each), measures_of);
  for (const char* measure : kMeasures) {
    std::vector<double> values;
    for (const OrderedJson& run : each) {
      if (run.contains(measure)) {
        values.push_back(run[measure]);
      }
    }
    summary[measure] = values.empty() ? OrderedJson() : mean_and_spread(values);
  }
  summary["diverged"] = std::ranges::count_if(
      each, [](const OrderedJson& run) { return run["diverged"].get<bool>(); });
  summary["runs"] = each;
  return summary;
}

std::string sweep_chart(const std::vector<Combination>& combinations) {
  const bool held_out = std::ranges::any_of(combinations, [](const Combination& combination) {
    return mean_curve(combination, "val_loss").points.size() > 1;
  });
  charts::LineChart chart{held_out ? "Held-out loss" : "Training loss", "step", "loss"};
  chart.note = train::note_on(combinations.front().runs.size());
  chart.y_scale = charts::Scale::Log;  // runs differ most where the loss is small
  for (const Combination& combination : combinations) {
    chart.series.push_back(mean_curve(combination, held_out ? "val_loss" : "loss"));
  }
  return charts::to_svg(chart);
}

}  // namespace headwise::experiments
