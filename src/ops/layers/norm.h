#pragma once

#include <ATen/core/Tensor.h>

namespace headwise::ops {

/// LayerNorm over the last dimension, or RMS norm if it does not center.
struct NormWeights {
  at::Tensor weight;
  at::Tensor bias;  // LayerNorm's alone, and optional
  bool centers = true;
  double epsilon = 0;
};

struct NormedSum {
  at::Tensor sum;
  at::Tensor normed;
};

/// x + addend and its norm, where `addend` is undefined or shaped like `x`. A residual stream
/// should go on from `sum` even without an addend: its gradient is then added in the norm's own
/// pass.
NormedSum normed_sum(const at::Tensor& x, const at::Tensor& addend, const NormWeights& norm);

}  // namespace headwise::ops
