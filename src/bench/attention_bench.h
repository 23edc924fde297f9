// headwise::attention against at::scaled_dot_product_attention, in one process.
#pragma once

#include <optional>

#include "bench/attention_case.h"
#include "bench/measure.h"
#include "headwise/ops/attention.h"

namespace headwise::bench {

struct BenchSettings {
  at::Device device = at::kCPU;
  Backend backend = Backend::Auto;
  double seconds = 1;  // for each pass of each case
  /// Without the peer there is no check either, so cases too large for both can be run.
  bool peer = true;
};

struct PassResult {
  Backend backend = Backend::Auto;
  Timing ours;
  std::optional<Timing> peer;
  double operations = 0;
  /// Our peak memory beyond the inputs, the output and the gradients.
  double extra_bytes = 0;
  /// On a CPU, the multiply-add rate in GFLOP/s. Other work on the machine moves it, so it is
  /// timed in turn with the contenders.
  std::optional<double> ceiling;

  double gflops() const { return operations / ours.median / 1e6; }
};

struct AttentionResult {
  AttentionCase problem;
  PassResult forward;
  std::optional<PassResult> both;
  /// Our RMS error against float64 over the peer's: the worst of the output and the gradients.
  std::optional<double> error_ratio;
};

/// Throws if our result differs from float64 by more than rounding explains.
AttentionResult bench_attention(const AttentionCase& problem, const BenchSettings& settings);

}  // namespace headwise::bench
