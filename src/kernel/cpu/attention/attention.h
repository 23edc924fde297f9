// Tiled attention in memory linear in the length. docs/kernel.md describes the method.
#pragma once

#include <cstdint>
#include <functional>

#include "kernel/problem.h"

namespace headwise::kernel {

/// The caller's threads. The kernel starts none of its own.
struct Workers {
  using Task = std::function<void(std::int64_t)>;

  /// Results repeat bit for bit for a given count, whichever thread takes which task.
  std::int64_t count = 1;
  /// Calls `task(0)` to `task(tasks - 1)`, in any order or at once, and waits for them.
  /// Neighbouring tasks use neighbouring memory, so each worker does best with a run of them.
  std::function<void(std::int64_t tasks, const Task& task)> run;
};

void forward(const Problem& problem, const ForwardResult& result, const Workers& workers);

void backward(const Problem& problem, const BackwardInputs& inputs, const Gradients& gradients,
              const Workers& workers);

void multiply(const MatrixProduct& product, const Workers& workers);

void gelu(const Gelu& gelu, const Workers& workers);

/// The instruction set in use, such as "AVX2".
const char* simd_target();

/// Runs `rounds` rounds of independent multiply-adds and returns the operations done:
/// timed, this is the ceiling that benchmarks compare with.
double saturate_multiply_add(std::int64_t rounds);

}  // namespace headwise::kernel
