#pragma once

#include "kernel/cpu/machine.h"

namespace headwise::kernel {

/// out = gelu(x), or with a `grad_out`, the gradient of x. All three are dense.
struct Gelu {
  const float* x = nullptr;
  const float* grad_out = nullptr;
  float* out = nullptr;
  std::int64_t count = 0;
};

void gelu(const Gelu& gelu, const Workers& workers);

}  // namespace headwise::kernel
