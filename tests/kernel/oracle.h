// Attention in scalar float64 loops, sharing no arithmetic with the kernel.
#pragma once

#include <vector>

#include "kernel/problem.h"

namespace headwise::kernel::test {

/// Dense arrays, in the shapes that `Problem` gives.
struct Expected {
  std::vector<double> out, grad_q, grad_k, grad_v, grad_sinks;
  std::vector<double> grad_bias;  // laid out by `bias_strides`
};

double value_at(const Input& array, std::int64_t b, std::int64_t h, std::int64_t i, std::int64_t j);

/// The nearest value of a 16-bit type. `Float32` stands for no rounding at all.
double rounded(Element type, double value);

/// With a 16-bit `type`, this is the formula computed in that type: each step's result is rounded.
Expected solve(const Problem& problem, const Input& grad_out, const Strides& bias_strides,
               std::int64_t bias_size, Element type = Element::Float32);

}  // namespace headwise::kernel::test
