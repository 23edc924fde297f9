// What lies between LibTorch's tensors and any of headwise's CPU kernels.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include "ops/node.h"
#include "ops/threads.h"
#include "os/memory.h"

namespace headwise::ops {

/// Whether `x` is values in memory and no more.
inline bool is_plain(const at::Tensor& x) {
  return x.layout() == at::kStrided && x.has_storage() && !x.is_neg() && !x._is_zerotensor() &&
         !has_tangent(x);
}

/// Whether a CPU kernel can read `x`.
inline bool suits_kernel(const at::Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kFloat && is_plain(x) && x.numel() > 0;
}

inline at::Tensor on_huge_pages(at::Tensor fresh) {
  if (fresh.is_cpu()) {
    os::prefer_huge_pages(fresh.data_ptr(), fresh.nbytes());
  }
  return fresh;
}

}  // namespace headwise::ops
