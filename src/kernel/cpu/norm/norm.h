// LayerNorm and RMS norm of dense rows, with the residual sum before them and its gradient.
#pragma once

#include "kernel/cpu/machine.h"

namespace headwise::kernel {

/// A row's normed values are (x - mean) * scale.
struct Moments {
  float mean;
  float scale;
};

/// What both passes take. Both sizes are at least 1.
struct RowNorm {
  std::int64_t rows = 1;
  std::int64_t width = 1;
  bool centers = true;  // false for RMS norm
  float epsilon = 0;
  const float* weight = nullptr;  // [width]
  Moments* moments = nullptr;     // [rows], from the forward pass for the backward
};

/// out = norm(x) * weight + bias. With an `addend`, sum = x + addend takes the place of x.
struct NormForward {
  const float* x = nullptr;
  const float* addend = nullptr;
  const float* bias = nullptr;
  float* sum = nullptr;
  float* out = nullptr;
};

struct NormBackward {
  const float* x = nullptr;  // what was normed
  const float* grad_out = nullptr;
  const float* grad_residual = nullptr;  // optional; added to `grad_x`
  float* grad_x = nullptr;
  float* grad_weight = nullptr;
  float* grad_bias = nullptr;
};

void normalize(const RowNorm& norm, const NormForward& pass, const Workers& workers);
void normalize(const RowNorm& norm, const NormBackward& pass, const Workers& workers);

}  // namespace headwise::kernel
