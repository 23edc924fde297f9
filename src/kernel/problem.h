// What the kernel is asked to compute, as pointers and 64-bit strides.
// Shape letters: B batch, H query heads, G key/value heads, L queries, S keys,
// D key width, Dv value width.
#pragma once

#include <cstdint>

#include "kernel/dropout.h"

namespace headwise::kernel {

enum class Element : std::uint8_t { Float32, BFloat16, Float16, Bool };

constexpr std::int64_t size_of(Element type) {
  if (type == Element::Float32) {
    return 4;
  }
  return type == Element::Bool ? 1 : 2;
}

/// Steps, in elements, along the four dimensions. Zero broadcasts.
struct Strides {
  std::int64_t batch = 0;
  std::int64_t head = 0;
  std::int64_t row = 0;
  std::int64_t column = 0;

  std::int64_t offset(std::int64_t b, std::int64_t h, std::int64_t i, std::int64_t j) const {
    return b * batch + h * head + i * row + j * column;
  }
};

/// A 4-D array that the kernel reads. Null `data` means that it is absent.
struct Input {
  const void* data = nullptr;
  Element type = Element::Float32;
  Strides strides;

  explicit operator bool() const { return data != nullptr; }
  const void* at(std::int64_t b, std::int64_t h, std::int64_t i, std::int64_t j = 0) const {
    return static_cast<const char*>(data) + strides.offset(b, h, i, j) * size_of(type);
  }
};

/// A 4-D array that the kernel writes: always float32, with adjacent columns.
struct Output {
  float* data = nullptr;
  Strides strides;

  explicit operator bool() const { return data != nullptr; }
  float* at(std::int64_t b, std::int64_t h, std::int64_t i, std::int64_t j = 0) const {
    return data + strides.offset(b, h, i, j);
  }
};

/// Farther than any two positions can be apart, and safe to add to one.
constexpr std::int64_t kUnlimited = std::int64_t{1} << 60;

/// One attention call. Every size is at least 1, and H is a multiple of G.
struct Problem {
  std::int64_t batch = 1;
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::int64_t queries = 1;
  std::int64_t keys = 1;
  std::int64_t key_width = 1;
  std::int64_t value_width = 1;

  Input q;  // [B,H,L,D]
  Input k;  // [B,G,S,D]
  Input v;  // [B,G,S,Dv]

  float scale = 1;
  float softcap = 0;  // 0: none

  // Query i stands at p = i + query_offset, and sees keys p - reach_back to p + reach_ahead.
  std::int64_t query_offset = 0;
  std::int64_t reach_back = kUnlimited;
  std::int64_t reach_ahead = kUnlimited;

  Input mask;                              // [B,H,L,S], bool
  Input bias;                              // [B,H,L,S]
  const std::uint8_t* key_mask = nullptr;  // [B,S], zero for padding
  const std::int64_t* segments = nullptr;  // [B,S]
  const float* alibi = nullptr;            // [H]
  const float* sinks = nullptr;            // [H]
  Dropout dropout;

  std::int64_t group_size() const { return heads / kv_heads; }
  /// The query rows that share one key/value head.
  std::int64_t group_rows() const { return group_size() * queries; }
  /// The place of a query in a dense [B,H,L] array.
  std::int64_t row_index(std::int64_t b, std::int64_t h, std::int64_t i) const {
    return (b * heads + h) * queries + i;
  }
};

/// A query's softmax: weight = exp(score - max) / sum. The two are kept apart because
/// max + log(sum) rounds the sum away when the scores are huge.
struct Normalizer {
  float max;
  float sum;  // 0 for a query that sees nothing
};

struct ForwardResult {
  Output out;                         // [B,H,L,Dv]
  Normalizer* normalizers = nullptr;  // [B,H,L]
};

struct BackwardInputs {
  Input out;                                // [B,H,L,Dv]
  Input grad_out;                           // [B,H,L,Dv]
  const Normalizer* normalizers = nullptr;  // [B,H,L]
};

struct Gradients {
  Output q;
  Output k;
  Output v;
  Output bias;             // optional; zeroed by the caller; summed along zero strides
  float* sinks = nullptr;  // optional; [B,H,L], for the caller to sum over B and L
};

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

/// out = gelu(x), or with a `grad_out`, the gradient of x. All three are dense.
struct Gelu {
  const float* x = nullptr;
  const float* grad_out = nullptr;
  float* out = nullptr;
  std::int64_t count = 0;
};

}  // namespace headwise::kernel
