// Any figures of any runs and sweeps, on one chart.
#pragma once

#include "charts/chart.h"
#include "experiments/data_source.h"

namespace headwise::experiments {

/// Runs that differ only in their seeds, and so share a curve.
struct RunGroup {
  std::string name;
  std::vector<std::filesystem::path> runs;
};

/// Each of `folders` is a run, a sweep, or one combination of a sweep. A seed that has not come as
/// far as the others is left out, with a warning.
std::vector<RunGroup> groups_in(const std::vector<std::string>& folders);

/// `figures` and `along` are keys of metrics.jsonl. Throws if a run lacks one.
charts::LineChart metrics_chart(const std::vector<RunGroup>& groups,
                                const std::vector<std::string>& figures, const std::string& along);

/// Scores each model on its own held-out data at each of `lengths`. `figures` are those of an
/// evaluation.
charts::LineChart lengths_chart(const std::vector<RunGroup>& groups,
                                const std::vector<std::string>& figures,
                                const std::vector<std::int64_t>& lengths, at::Device device);

}  // namespace headwise::experiments
