// What lies between LibTorch's tensors and any of headwise's CPU kernels.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include "ops/node.h"
#include "ops/threads.h"

namespace headwise::ops {

/// Whether `x` is float32 values in the CPU's memory and no more, which a kernel can read.
inline bool suits_kernel(const at::Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kFloat && x.layout() == at::kStrided &&
         x.has_storage() && x.numel() > 0 && !x.is_neg() && !x._is_zerotensor() && !has_tangent(x);
}

/// The same for a layer's output gradient. A kernel gives only first derivatives, so a backward
/// pass that is itself being recorded must use LibTorch's operators.
inline bool suits_backward_kernel(const at::Tensor& grad) {
  return !at::GradMode::is_enabled() && suits_kernel(grad);
}

/// A large tensor comes fresh from the system each time, and its first write would fault once
/// for every 4 KiB. Asking for huge pages, where they are not the default, spares most of that.
at::Tensor on_huge_pages(at::Tensor fresh);

}  // namespace headwise::ops
