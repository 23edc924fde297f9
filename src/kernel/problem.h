// What an attention kernel is asked to compute. In this folder, a GPU can call what is constexpr.
// Shape letters: B batch, H query heads, G key/value heads, L queries, S keys,
// D key width, Dv value width.
#pragma once

#include <cstdint>

#include "kernel/array.h"
#include "kernel/dropout.h"
#include "kernel/features.h"
#include "kernel/range.h"

namespace headwise::kernel {

/// Farther than any two positions can be apart, and safe to add to one.
constexpr std::int64_t kUnlimited = std::int64_t{1} << 60;

enum class Visibility : std::uint8_t { Hidden, Partial, Full };

/// [B,H,L,R], with each query's ranges side by side. They may hold any numbers.
struct KeyRanges {
  const Range* data = nullptr;
  Strides strides;
  std::int64_t count = 0;

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr const Range* at(std::int64_t b, std::int64_t h, std::int64_t i, std::int64_t r) const {
    return data + strides.offset(b, h, i, 0) + r;
  }
};

struct RelativeBias {
  const float* table = nullptr;  // [H, entries]
  std::int64_t entries = 0;
  std::int64_t origin = 0;  // the entry of query i and key i, which may lie outside the table

  constexpr explicit operator bool() const { return table != nullptr; }
  /// The place in the table for query i and key i + ahead.
  constexpr std::int64_t entry(std::int64_t h, std::int64_t ahead) const {
    return h * entries + std::clamp<std::int64_t>(origin + ahead, 0, entries - 1);
  }
};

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

  Input mask;                                    // [B,H,L,S], bool
  Input bias;                                    // [B,H,L,S]
  const std::uint8_t* key_mask = nullptr;        // [B,S], zero for padding
  const std::int64_t* segments = nullptr;        // [B,S]
  const std::int64_t* query_segments = nullptr;  // [B,L]; given whenever `segments` are
  KeyRanges key_ranges;
  RelativeBias relative_bias;
  const float* alibi = nullptr;  // [H]
  const float* sinks = nullptr;  // [H]
  Dropout dropout;
  Features features = kKernelFeatures;  // at least those in use

  constexpr std::int64_t group_size() const { return heads / kv_heads; }
  /// The query rows that share one key/value head.
  constexpr std::int64_t group_rows() const { return group_size() * queries; }
  /// The place of a query in a dense [B,H,L] array.
  constexpr std::int64_t row_index(std::int64_t b, std::int64_t h, std::int64_t i) const {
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
  const float* grad_lse = nullptr;          // optional; [B,H,L]
};

struct Gradients {
  Output q;
  Output k;
  Output v;
  Output bias;                     // optional; zeroed by the caller; summed along zero strides
  float* sinks = nullptr;          // optional; [B,H,L], for the caller to sum over B and L
  float* relative_bias = nullptr;  // optional; zeroed by the caller; shaped like the table
};

}  // namespace headwise::kernel
