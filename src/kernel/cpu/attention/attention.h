// Tiled attention in memory linear in the length. docs/kernel.md describes the method.
#pragma once

#include "kernel/cpu/machine.h"
#include "kernel/problem.h"

namespace headwise::kernel {

void forward(const Problem& problem, const ForwardResult& result, const Workers& workers);

void backward(const Problem& problem, const BackwardInputs& inputs, const Gradients& gradients,
              const Workers& workers);

}  // namespace headwise::kernel
