// The layers around attention on a GPU, in one launch each way. They use no tensor cores. Every
// pointer is to dense memory of the current device, and every width is a whole number of chunks.
#pragma once

#include "kernel/cuda/rows.h"
#include "kernel/dropout.h"
#include "kernel/range.h"

namespace headwise::kernel::cuda {

constexpr int kLeastLayerCapability = 75;

/// False where nvcc has not compiled these kernels; `run` then throws.
bool layers_are_built();

/// A matrix of `rows` tokens. Its arrays of 16 bits have this `type`.
struct TokenRows {
  /// Each block of a kernel takes this many.
  static constexpr int kInBlock = 32;

  Element type = Element::BFloat16;
  std::int64_t rows = 1;
  int width = kChunk;

  constexpr std::int64_t blocks() const { return divide_up(rows, kInBlock); }
};

/// A row's normed values are (x - mean) * scale.
struct alignas(8) Moments {
  float mean;
  float scale;
};

/// What both passes of norm(x + dropout(term)) * weight + bias take. Without a term, dropout
/// takes x.
struct ResidualNorm : TokenRows {
  static constexpr int kWidest = 1024;  // a warp holds a row in its registers

  bool centers = true;           // false for RMS norm
  bool normed_is_float = false;  // and so is its gradient
  Dropout dropout;
  const std::int64_t* seed = nullptr;  // with dropout
  const float* weight = nullptr;
  Moments* moments = nullptr;  // [rows], from the forward pass for the backward
};

struct NormForward : ResidualNorm {
  float epsilon = 0;
  const float* bias = nullptr;  // optional
  const float* x = nullptr;
  const std::uint16_t* term = nullptr;  // optional
  float* sum = nullptr;                 // optional
  void* normed = nullptr;
};

struct NormBackward : ResidualNorm {
  const float* sum = nullptr;
  const void* grad_normed = nullptr;
  const float* grad_sum = nullptr;  // optional
  float* grad_x = nullptr;
  std::uint16_t* grad_term = nullptr;  // if there was a term
  bool has_bias = false;
  /// [1 or 2, width, blocks]: the gradients of the weight and any bias, for the caller to sum.
  float* grad_weights = nullptr;
};

/// relu(x)^2; or if `is_gated`, silu(a) * b for the halves of a row of `x`, which is twice as wide.
/// With `grad`, it writes the gradient of `x` instead.
struct Activation : TokenRows {
  bool is_gated = false;
  const std::uint16_t* x = nullptr;
  const std::uint16_t* grad = nullptr;
  std::uint16_t* out = nullptr;
};

/// The RMS norm and the rotary positions of the queries and keys in rows of `heads` heads, each
/// `width` wide, which is a multiple of two chunks. The backward pass takes gradients as `in`.
struct QueriesAndKeys : TokenRows {
  static constexpr int kWidest = 512;

  int heads = 1;
  int turned_heads = 1;  // the first ones; the others are values, and stay as they are
  bool is_backward = false;
  float epsilon = 0;  // 0 for no norm
  bool adjacent = true;
  const float* angles = nullptr;  // optional; a cosine and a sine in place of each pair of a head
  std::int64_t angle_rows = 1;    // after which they repeat
  const std::uint16_t* x = nullptr;  // for the norm's backward pass: what was normed
  const std::uint16_t* in = nullptr;
  std::uint16_t* out = nullptr;  // may be `in`
};

/// These queue their work on a `cudaStream_t`, and throw std::runtime_error if a launch fails.
void run(const NormForward& pass, void* stream);
void run(const NormBackward& pass, void* stream);
void run(const Activation& pass, void* stream);
void run(const QueriesAndKeys& pass, void* stream);

}  // namespace headwise::kernel::cuda
