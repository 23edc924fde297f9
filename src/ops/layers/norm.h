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

/// x + dropout(term), not yet added up, so that the norm that follows can do it in its own pass.
/// Without a term it is dropout(x).
struct Residual {
  at::Tensor x;
  at::Tensor term;  // undefined, or shaped like `x`
  double dropout = 0;
  at::Tensor
      seed;  // optional; asks for the pattern of dropout_pattern.h, as the GPU's kernel has it

  /// The same with the dropout done.
  Residual dropped() const;
  at::Tensor sum() const;
};

/// The sum and its norm. A residual stream should go on from `sum` even without a term: its
/// gradient is then added in the norm's own pass. If `normed` is only `for_products`, it may come
/// in the type that autocast gives those.
NormedSum normed_sum(const Residual& stream, const NormWeights& norm, bool for_products = false);

/// The same in LibTorch's operators.
NormedSum norm_formula(const Residual& stream, const NormWeights& norm);

}  // namespace headwise::ops
