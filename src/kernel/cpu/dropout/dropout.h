#pragma once

#include "kernel/cpu/machine.h"
#include "kernel/dropout.h"

namespace headwise::kernel {

/// out = x without the elements that `dropout` removes, and scaled to keep its mean. Both are
/// dense, and may be one. The same call on the gradient is the backward pass.
void drop_elements(const float* x, float* out, std::int64_t count, const Dropout& dropout,
                   const Workers& workers);

}  // namespace headwise::kernel
