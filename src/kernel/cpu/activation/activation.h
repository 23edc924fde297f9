#pragma once

#include <cstdint>

#include "kernel/range.h"

namespace headwise::kernel {

enum class Curve : std::uint8_t { Relu, SquaredRelu, Gelu };

/// out = curve(x), or with a `grad_out`, the gradient of x. All three are dense, and `out` may be
/// either of the others.
struct Activation {
  Curve curve = Curve::Gelu;
  const float* x = nullptr;
  const float* grad_out = nullptr;
  float* out = nullptr;
};

void activate(const Activation& activation, Range elements);

}  // namespace headwise::kernel
