// The MLP's activations. Each keeps its input's type under autocast, and goes through a kernel
// where that is faster than LibTorch.
#pragma once

#include <ATen/core/Tensor.h>

namespace headwise::ops {

at::Tensor gelu(const at::Tensor& x);
at::Tensor squared_relu(const at::Tensor& x);
/// silu(a) * b, for the two halves of each row.
at::Tensor swiglu(const at::Tensor& x);

}  // namespace headwise::ops
