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

using kernel::Feature;
using kernel::Features;
using kernel::kUnlimited;
using kernel::Range;

/// The part of a call that is not tensors.
struct Settings {
  Features features;
  double scale = 1;
  double softcap = 0;  // 0: none
  double dropout = 0;
  // Query i stands at p = i + query_offset, and sees keys p - reach_back to p + reach_ahead.
  std::int64_t query_offset = 0;
  std::int64_t reach_back = kUnlimited;
  std::int64_t reach_ahead = kUnlimited;
  // What was taken off `query_offset`. ALiBi leaves that distance out of every score, and `sinks`
  // were raised to match.
  std::int64_t alibi_gap = 0;
  // Where a block lies in the call that it was cut from; dropout counts from there.
  std::int64_t first_query = 0;
  std::int64_t first_key = 0;
  std::int64_t all_queries = 0;
  /// Whether its passes run apart from one another, as in compiled_passes.h.
  bool is_compiled = false;
};

/// The inputs that can have a gradient, or those gradients, by their places.
enum Trainable : std::uint8_t { kQ, kK, kV, kBias, kSinks, kRelativeBias, kTrainables };
using Trainables = std::array<at::Tensor, kTrainables>;
using Wanted = std::array<bool, kTrainables>;

/// An undefined tensor is an option that was not given.
struct CallTensors {
  at::Tensor q;               // [B,H,L,D]
  at::Tensor k;               // [B,G,S,D]
  at::Tensor v;               // [B,G,S,Dv]
  at::Tensor bias;            // 4-D, broadcasts to [B,H,L,S]
  at::Tensor sinks;           // [H]
  at::Tensor relative_bias;   // [H,2N+1]
  at::Tensor mask;            // as `bias`
  at::Tensor key_mask;        // [B,S]
  at::Tensor query_segments;  // [B,L]; undefined where they are the keys'
  at::Tensor key_segments;    // [B,S]
  at::Tensor key_ranges;      // broadcasts to [B,H,L,R,2]; counts keys from before `first_key`
  at::Tensor alibi;           // [H]
  at::Tensor seed;            // int64 scalar, on the device so that no host waits for it

  Trainables trainables() const { return {q, k, v, bias, sinks, relative_bias}; }
  const at::Tensor& segments_of_queries() const {
    return query_segments.defined() ? query_segments : key_segments;
  }
  /// [B,H,L,S], which are symbols while a compiler traces the call.
  std::array<c10::SymInt, 4> score_sizes() const {
    return {q.sym_size(0), q.sym_size(1), q.sym_size(2), k.sym_size(2)};
  }
  /// The type that scores and sums are kept in.
  at::ScalarType sum_type() const { return at::promote_types(q.scalar_type(), at::kFloat); }
};

/// The trainables come first.
inline constexpr std::array kCallTensors{&CallTensors::q,
                                         &CallTensors::k,
                                         &CallTensors::v,
                                         &CallTensors::bias,
                                         &CallTensors::sinks,
                                         &CallTensors::relative_bias,
                                         &CallTensors::mask,
                                         &CallTensors::key_mask,
                                         &CallTensors::query_segments,
                                         &CallTensors::key_segments,
                                         &CallTensors::key_ranges,
                                         &CallTensors::alibi,
                                         &CallTensors::seed};

/// A size as a number. Where it is a symbol, this ties the compiled code to its present value.
inline std::int64_t fixed(const c10::SymInt& size) { return size.guard_int(__FILE__, __LINE__); }

struct Call : Settings, CallTensors {
  /// Only in a call of any size, as in portable.h: [L], in place of `query_offset`.
  at::Tensor query_positions;

  std::int64_t batch() const { return fixed(q.sym_size(0)); }
  std::int64_t heads() const { return fixed(q.sym_size(1)); }
  std::int64_t kv_heads() const { return fixed(k.sym_size(1)); }
  std::int64_t queries() const { return fixed(q.sym_size(2)); }
  std::int64_t keys() const { return fixed(k.sym_size(2)); }

  bool has_any_size() const { return query_positions.defined(); }
  /// Whether `causal` or `window` hides any key from any query, on either side.
  bool hides_ahead() const {
    return has_any_size() ? reach_ahead < kUnlimited - 1 : query_offset + reach_ahead < keys() - 1;
  }
  bool hides_behind() const {
    return has_any_size() ? reach_back < kUnlimited - 1
                          : query_offset + queries() - 1 - reach_back > 0;
  }
  bool may_hide_a_whole_row() const {
    using enum Feature;
    const bool band_misses_the_keys =
        has_any_size()
            ? hides_ahead()
            : query_offset + reach_ahead < 0 || query_offset + queries() - 1 - reach_back >= keys();
    return band_misses_the_keys || !features.are_within({Alibi, Softcap, Sinks, Dropout, Lse});
  }

  /// The result is the output, the weights of a call without values, or as lse.h has it.
  bool gives_lse() const { return features.has(Feature::Lse); }
  at::ScalarType result_type() const { return gives_lse() ? sum_type() : q.scalar_type(); }
  c10::SymInt result_width() const { return v.sym_size(3) + (gives_lse() ? 1 : 0); }

  Call with(const Trainables& inputs) const;
  Call without_values() const;
  /// The same call for some of the queries and keys, made of views.
  Call block(Range queries, Range keys) const;
};

/// Checks the arguments of `function`, and throws if they break a rule. `v` may be undefined.
Call checked_call(const char* function, const at::Tensor& q, const at::Tensor& k,
                  const at::Tensor& v, const AttentionOptions& options);

/// The same without `query_offset`, so that symbolic lengths stay as they are.
Call checked_unplaced_call(const char* function, const at::Tensor& q, const at::Tensor& k,
                           const at::Tensor& v, const AttentionOptions& options);

/// The same for the tensors alone, which leaves every symbolic size as it is.
CallTensors checked_tensors(const char* function, const at::Tensor& q, const at::Tensor& k,
                            const at::Tensor& v, const AttentionOptions& options);

/// A [B,H,L,*] result with as many dimensions as the caller's `q`.
at::Tensor shaped_like(const at::Tensor& q, const at::Tensor& result);

}  // namespace headwise::ops
