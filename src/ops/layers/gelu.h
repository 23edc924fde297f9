#pragma once

#include <ATen/core/Tensor.h>

namespace headwise::ops {

/// As at::gelu. Dense float32 on a CPU goes through the kernel, which is faster at it.
at::Tensor gelu(const at::Tensor& x);

}  // namespace headwise::ops
