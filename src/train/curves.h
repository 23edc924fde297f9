// The figures of runs, as curves for a chart.
#pragma once

#include <span>

#include "charts/chart.h"
#include "headwise/train/trainer.h"

namespace headwise::train {

using History = std::vector<StepReport>;

/// The mean of `figure` over the runs, by that of `along`, at the steps where all have it; and the
/// band from the least run to the most. Both are keys of metrics.jsonl. Where there would be over
/// `most_points`, each stands for a stretch of steps.
std::vector<charts::Point> mean_points(std::span<const History> runs, const std::string& figure,
                                       const std::string& along, std::int64_t most_points);

/// What a chart of such means says of them. It is empty for one seed.
std::string note_on(std::size_t seeds);

/// A run's loss.svg.
std::string loss_chart(const History& history);

}  // namespace headwise::train
