#pragma once

#include <ATen/core/Tensor.h>

#include "kernel/dropout.h"

namespace headwise::ops {

/// As at::dropout in training, but with another pattern for dense float32 on a CPU. LibTorch draws
/// that one number at a time and stores it; the kernel computes it from a seed, in both passes.
at::Tensor dropout(const at::Tensor& x, double rate);

/// Its two steps, for float32 on a CPU. A rate of 0 draws nothing and drops nothing.
kernel::Dropout draw_pattern(double rate);
at::Tensor with_pattern(const at::Tensor& x, const kernel::Dropout& pattern);

}  // namespace headwise::ops
