// Fused or per-head? Agreement, time, memory and learning, side by side.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "bench/measure.h"

namespace headwise::bench {

/// The keys by which contenders are picked. A layer has only the first three.
inline constexpr std::array kContenderKeys{
    "fused", "per-head", "libtorch", "fused-reference", "per-head-reference", "libtorch-parts"};

struct ModuleCase {
  std::int64_t batch = 8;
  std::int64_t length = 128;
  std::int64_t width = 256;
  std::int64_t heads = 8;
  bool causal = true;
  at::ScalarType type = at::kFloat;
  at::Device device = at::kCPU;
  /// Compares whole encoder layers, with these two options.
  bool layer = false;
  std::int64_t feedforward = 2048;
  double dropout = 0.1;
  std::vector<std::string> only;  // keys of contenders; empty for all
};

struct ContenderResult {
  std::string name;
  std::string key;
  std::int64_t parameters = 0;
  /// The largest difference from float64, as a share of the largest value. For a layer's gradient
  /// it is the RMS difference.
  double output_difference = 0;
  double gradient_difference = 0;
  Timing forward;
  Timing backward;
  double peak_bytes = 0;

  double milliseconds() const { return forward.median + backward.median; }
  bool agrees(double tolerance) const {
    return output_difference <= tolerance && gradient_difference <= tolerance;
  }
};

/// One result for each of `all_contenders` or `layer_contenders`, timed for about `seconds` in all.
std::vector<ContenderResult> compare_modules(const ModuleCase& problem, double seconds);

/// Each contender's loss at each step of learning to imitate another module, on the same batches.
/// `on_progress` gets the share that is done.
std::vector<std::vector<double>> compare_learning(const ModuleCase& problem, std::int64_t steps,
                                                  const std::function<void(double)>& on_progress);

}  // namespace headwise::bench
