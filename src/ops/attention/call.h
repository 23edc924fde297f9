// One attention call, checked and in the single form that all backends take.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/promote_types.h>

#include <array>
#include <cstdint>

#include "headwise/ops/attention.h"
#include "kernel/problem.h"
#include "kernel/range.h"

namespace headwise::ops {

using kernel::kUnlimited;
using kernel::Range;

/// The part of a call that is not tensors.
struct Settings {
  double scale = 1;
  double softcap = 0;  // 0: none
  double dropout = 0;
  // Query i stands at p = i + query_offset, and sees keys p - reach_back to p + reach_ahead.
  std::int64_t query_offset = 0;
  std::int64_t reach_back = kUnlimited;
  std::int64_t reach_ahead = kUnlimited;
  // Where a block lies in the call that it was cut from; dropout counts from there.
  std::int64_t first_query = 0;
  std::int64_t first_key = 0;
  std::int64_t all_queries = 0;
};

/// The inputs that can have a gradient, or those gradients: q, k, v, bias, sinks.
using Trainables = std::array<at::Tensor, 5>;
using Wanted = std::array<bool, 5>;
enum Trainable : std::uint8_t { kQ, kK, kV, kBias, kSinks };

/// An undefined tensor is an option that was not given.
struct Call : Settings {
  at::Tensor q;               // [B,H,L,D]
  at::Tensor k;               // [B,G,S,D]
  at::Tensor v;               // [B,G,S,Dv]
  at::Tensor bias;            // 4-D, broadcasts to [B,H,L,S]
  at::Tensor sinks;           // [H]
  at::Tensor mask;            // as `bias`
  at::Tensor key_mask;        // [B,S]
  at::Tensor query_segments;  // [B,L]
  at::Tensor key_segments;    // [B,S]
  at::Tensor alibi;           // [H]
  at::Tensor seed;            // int64 scalar, on the device so that no host waits for it

  std::int64_t batch() const { return q.size(0); }
  std::int64_t heads() const { return q.size(1); }
  std::int64_t kv_heads() const { return k.size(1); }
  std::int64_t queries() const { return q.size(2); }
  std::int64_t keys() const { return k.size(2); }

  /// Whether `causal` or `window` hides any key from any query, on either side.
  bool hides_ahead() const { return query_offset + reach_ahead < keys() - 1; }
  bool hides_behind() const { return query_offset + queries() - 1 - reach_back > 0; }
  bool may_hide_a_whole_row() const {
    const bool band_misses_the_keys =
        query_offset + reach_ahead < 0 || query_offset + queries() - 1 - reach_back >= keys();
    return band_misses_the_keys || mask.defined() || key_mask.defined() || key_segments.defined() ||
           bias.defined();
  }
  /// The type that scores and sums are kept in.
  at::ScalarType sum_type() const { return at::promote_types(q.scalar_type(), at::kFloat); }

  Trainables trainables() const { return {q, k, v, bias, sinks}; }
  Call with(const Trainables& inputs) const;
  /// The same call for some of the queries and keys, made of views.
  Call block(Range queries, Range keys) const;
};

/// Checks the arguments of `function`, and throws if they break a rule. `v` may be undefined.
Call checked_call(const char* function, const at::Tensor& q, const at::Tensor& k,
                  const at::Tensor& v, const AttentionOptions& options);

}  // namespace headwise::ops
