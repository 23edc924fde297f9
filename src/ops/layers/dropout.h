#pragma once

#include <ATen/core/Tensor.h>

namespace headwise::ops {

/// As at::dropout in training, but with another pattern for dense float32 on a CPU. LibTorch draws
/// that one number at a time and stores it; the kernel computes it from a seed, in both passes.
at::Tensor dropout(const at::Tensor& x, double rate);

}  // namespace headwise::ops
