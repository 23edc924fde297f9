#pragma once

#include "kernel/cpu/machine.h"

namespace headwise::kernel {

/// A float32 matrix whose rows, or else whose columns, are dense and `stride` apart.
struct Factor {
  const float* data = nullptr;
  std::int64_t stride = 0;
  bool transposed = false;
};

/// c = a b + bias, for the projections around attention. Every size is at least 1.
struct MatrixProduct {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  std::int64_t depth = 1;
  Factor a;                     // [rows, depth]
  Factor b;                     // [depth, columns]
  const float* bias = nullptr;  // [columns]
  float* c = nullptr;           // [rows, columns], dense
};

void multiply(const MatrixProduct& product, const Workers& workers);

}  // namespace headwise::kernel
