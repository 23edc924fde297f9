#pragma once

#include "kernel/cpu/machine.h"

namespace headwise::kernel {

/// A float32 matrix whose rows, or else whose columns, are dense and `stride` apart.
struct Factor {
  const float* data = nullptr;
  std::int64_t stride = 0;
  bool transposed = false;
};

/// c = a b + bias + addend, for the projections around attention. Every size is at least 1.
struct MatrixProduct {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  std::int64_t depth = 1;
  Factor a;                       // [rows, depth]
  Factor b;                       // [depth, columns]
  const float* bias = nullptr;    // [columns]
  float* c = nullptr;             // [rows, columns], dense
  const float* addend = nullptr;  // like c
  /// If given, it gets each run of c's elements once, when that is complete and still in the cache.
  std::function<void(Range elements)> finish;
};

/// b is packed in strips of columns, and this is a multiple of every strip's width.
constexpr std::int64_t kColumnStep = 64;

/// Whether such a b is packed as one block, which is where this kernel is at its best.
inline bool packs_at_once(std::int64_t depth, std::int64_t columns) {
  return depth * round_up(columns, kColumnStep) <= l2_floats() / 2;
}

void multiply(const MatrixProduct& product, const Workers& workers);

/// The product of a row of ones and a dense `x`, which is the gradient of a bias.
void sum_rows(const float* x, std::int64_t rows, std::int64_t width, float* sums,
              const Workers& workers);

}  // namespace headwise::kernel
