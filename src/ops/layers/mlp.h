#pragma once

#include <ATen/core/Tensor.h>

#include "kernel/cpu/activation/activation.h"

namespace headwise::ops {

using kernel::Curve;

/// The biases may be undefined.
struct MlpWeights {
  at::Tensor in;  // [hidden, E]
  at::Tensor in_bias;
  at::Tensor out;  // [E, hidden]
  at::Tensor out_bias;
};

/// residual + Linear(dropout(curve(Linear(x)))), where `residual` is undefined or shaped like `x`.
/// Where the kernel computes the products, the rest is done on their tiles while those are cached.
at::Tensor mlp(const at::Tensor& x, const MlpWeights& weights, Curve curve, double dropout,
               const at::Tensor& residual = {});

/// `mlp` through the kernel on any CPU. The tensors are float32 and not empty.
at::Tensor mlp_in_kernel(const at::Tensor& x, const MlpWeights& weights, Curve curve,
                         double dropout, const at::Tensor& residual);

}  // namespace headwise::ops
