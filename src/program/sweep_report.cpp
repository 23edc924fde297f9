#include "program/sweep_report.h"

#include <cmath>
#include <iostream>
#include <numeric>

#include "charts/chart.h"
#include "io/json.h"
#include "program/table.h"
#include "tasks/recipe.h"

namespace headwise::program {
namespace {

using Combination = SweepReport::Combination;
using OrderedJson = nlohmann::ordered_json;

constexpr std::array kMeasures{"loss", "accuracy", "seconds"};

/// A run's last held-out loss and accuracy and its training time, as far as it has them.
OrderedJson measures_of(const SweepReport::Run& run) {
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

double mean_of(const std::vector<double>& values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

/// The spread is the sample standard deviation, which one value does not have.
OrderedJson mean_and_spread(const std::vector<double>& values) {
  const double mean = mean_of(values);
  double squares = 0;
  for (const double value : values) {
    squares += (value - mean) * (value - mean);
  }
  const auto freedom = static_cast<double>(values.size() - 1);
  return {{"mean", mean},
          {"spread", freedom > 0 ? OrderedJson(std::sqrt(squares / freedom)) : OrderedJson()}};
}

OrderedJson summary_of(const Combination& combination) {
  OrderedJson summary;
  for (const auto& [key, value] : combination.settings) {
    summary["settings"][key] = tasks::typed_value(value);
  }
  std::vector<OrderedJson> runs;
  std::ranges::transform(combination.runs, std::back_inserter(runs), measures_of);
  for (const char* measure : kMeasures) {
    std::vector<double> values;
    for (const OrderedJson& run : runs) {
      if (run.contains(measure)) {
        values.push_back(run[measure]);
      }
    }
    summary[measure] = values.empty() ? OrderedJson() : mean_and_spread(values);
  }
  summary["diverged"] = std::ranges::count_if(
      runs, [](const OrderedJson& run) { return run["diverged"].get<bool>(); });
  summary["runs"] = runs;
  return summary;
}

std::string cell_of(const OrderedJson& measure, double factor, int decimals) {
  if (measure.is_null()) {
    return "";
  }
  const auto part = [&](const char* key) {
    return fixed(factor * measure[key].get<double>(), decimals);
  };
  return part("mean") + (measure["spread"].is_null() ? "" : " ± " + part("spread"));
}

/// At each step that has one, the mean over the seeds of the held-out or the training loss.
charts::Series mean_curve(const Combination& combination, bool held_out) {
  constexpr std::int64_t kMostPoints = 100;
  std::map<std::int64_t, std::vector<double>> by_step;
  for (const SweepReport::Run& run : combination.runs) {
    const std::int64_t last = run.history.empty() ? 0 : run.history.back().step;
    const std::int64_t stretch = last / kMostPoints + 1;  // steps averaged into one point
    for (const StepReport& report : run.history) {
      if (!held_out) {
        by_step[std::min(last, (report.step + stretch - 1) / stretch * stretch)].push_back(
            report.loss);
      } else if (report.evaluation) {
        by_step[report.step].push_back(report.evaluation->loss);
      }
    }
  }
  charts::Series curve{name_of(combination.settings)};
  for (const auto& [step, losses] : by_step) {
    curve.points.emplace_back(step, mean_of(losses));
  }
  return curve;
}

}  // namespace

std::string name_of(const Settings& settings) {
  std::vector<std::string> parts;
  for (const auto& [key, value] : settings) {
    parts.push_back(c10::str(key, "=", value));
  }
  return c10::Join(",", parts);
}

void SweepReport::print_table() const {
  std::vector<std::vector<std::string>> rows(1);
  for (const auto& setting : combinations.front().settings) {
    rows[0].push_back(setting.first);
  }
  const std::size_t keys = rows[0].size();
  rows[0].insert(rows[0].end(), {"held-out loss", "accuracy, %", "seconds", "diverged"});
  for (const Combination& combination : combinations) {
    const OrderedJson summary = summary_of(combination);
    std::vector<std::string>& row = rows.emplace_back();
    for (const auto& setting : combination.settings) {
      row.push_back(setting.second);
    }
    row.insert(row.end(), {cell_of(summary["loss"], 1, 4), cell_of(summary["accuracy"], 100, 1),
                           cell_of(summary["seconds"], 1, 1),
                           summary["diverged"] == 0
                               ? ""
                               : c10::str(summary["diverged"], " of ", combination.runs.size())});
  }
  for (std::size_t column = rows[0].size(); column-- > keys;) {  // those that no row fills go
    if (std::all_of(rows.begin() + 1, rows.end(),
                    [&](const auto& row) { return row[column].empty(); })) {
      for (std::vector<std::string>& row : rows) {
        row.erase(row.begin() + static_cast<std::ptrdiff_t>(column));
      }
    }
  }
  program::print_table(std::cout, rows, keys);
}

std::string SweepReport::json() const {
  OrderedJson all;
  for (const Combination& combination : combinations) {
    all["combinations"].push_back(summary_of(combination));
  }
  return all.dump(2) + '\n';
}

std::string SweepReport::svg() const {
  const bool held_out = std::ranges::any_of(combinations, [](const Combination& combination) {
    return mean_curve(combination, /*held_out=*/true).points.size() > 1;
  });
  const std::size_t seeds = combinations.front().runs.size();
  charts::LineChart chart{c10::str(held_out ? "Held-out" : "Training", " loss",
                                   seeds > 1 ? c10::str(", mean of ", seeds, " seeds") : ""),
                          "step", "loss"};
  chart.log_y = true;  // runs differ most where the loss is small
  for (const Combination& combination : combinations) {
    chart.series.push_back(mean_curve(combination, held_out));
  }
  return charts::to_svg(chart);
}

}  // namespace headwise::program
