// Attention in scalar float64 loops, sharing no arithmetic with the kernel.
#pragma once

#include <vector>

#include "kernel/case.h"

namespace headwise::kernel::test {

/// Dense arrays, in the shapes that `Problem` gives.
struct Expected {
  std::vector<double> out, grad_q, grad_k, grad_v, grad_sinks;
  std::vector<double> grad_bias;  // laid out as the case's `bias_sizes`
  std::vector<double> grad_relative_bias, lse;
};

/// A log-sum-exp in a form that can be subtracted: an arbitrary number stands for -inf.
inline double comparable(double lse) { return lse == -INFINITY ? -7 : lse; }

double value_at(const Input& array, std::int64_t b, std::int64_t h, std::int64_t i, std::int64_t j);

/// The nearest value of a 16-bit type. `Float32` stands for no rounding at all.
double rounded(Element type, double value);

/// With a 16-bit `type`, this is the formula computed in that type: each step's result is rounded.
Expected solve(const Case& drawn, Element type = Element::Float32);

}  // namespace headwise::kernel::test
