// Attention as operators that `torch.compile` and `torch.func` can follow.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "operators.h"
#include "ops/attention/call.h"

namespace headwise::python {

using at::Tensor;
using ops::CallTensors;

/// What every operator of attention takes first. Without `v`, its result is the weights.
constexpr const char* kCallSchema =
    "Tensor q, Tensor k, Tensor? v=None, Tensor? bias=None, Tensor? sinks=None, "
    "Tensor? relative_bias=None, Tensor? mask=None, Tensor? key_mask=None, "
    "Tensor? query_segments=None, Tensor? segments=None, Tensor? key_ranges=None, "
    "Tensor? alibi=None, Tensor? seed=None, "
    "float? scale=None, bool causal=False, SymInt? query_offset=None, SymInt? window=None, "
    "float? softcap=None, float dropout=0., str backend='auto', bool with_lse=False";

/// The options that are not tensors, as the caller gave them.
struct Scalars {
  std::optional<double> scale;
  bool causal = false;
  std::optional<c10::SymInt> query_offset;
  std::optional<c10::SymInt> window;
  std::optional<double> softcap;
  double dropout = 0;
  std::string backend;
  bool with_lse = false;

  /// `tensors` with these added. Symbolic numbers become fixed.
  AttentionOptions added_to(AttentionOptions tensors) const;
  /// `call` with the feature that no option gives it.
  ops::Call with_result(ops::Call call) const;
};

inline AttentionOptions tensor_options(const CallTensors& x) {
  return AttentionOptions()
      .bias(x.bias)
      .sinks(x.sinks)
      .mask(x.mask)
      .key_mask(x.key_mask)
      .segments(x.key_segments)
      .query_segments(x.query_segments)
      .key_ranges(x.key_ranges)
      .relative_bias(x.relative_bias)
      .alibi(x.alibi);
}

inline std::optional<Tensor> or_none(const Tensor& x) {
  return x.defined() ? std::optional(x) : std::nullopt;
}

/// The type of an operator that takes those arguments and then `More`.
template <class Result, class... More>
using Signature = Result(const Tensor&, const Tensor&, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe,
                         Maybe, Maybe, Maybe, Maybe, Maybe, std::optional<double>, bool,
                         std::optional<c10::SymInt>, std::optional<c10::SymInt>,
                         std::optional<double>, double, std::string_view, bool, More...);

/// Between an operator's list of arguments and the two structs that hold them here.
template <class Result, class... More>
struct Operator {
  template <Result (*kBody)(const CallTensors&, const Scalars&, More...)>
  static Result kernel(const Tensor& q, const Tensor& k, Maybe v, Maybe bias, Maybe sinks,
                       Maybe relative_bias, Maybe mask, Maybe key_mask, Maybe query_segments,
                       Maybe segments, Maybe key_ranges, Maybe alibi, Maybe seed,
                       std::optional<double> scale, bool causal,
                       std::optional<c10::SymInt> query_offset, std::optional<c10::SymInt> window,
                       std::optional<double> softcap, double dropout, std::string_view backend,
                       bool with_lse, More... more) {
    return kBody({q, k, or_undefined(v), or_undefined(bias), or_undefined(sinks),
                  or_undefined(relative_bias), or_undefined(mask), or_undefined(key_mask),
                  or_undefined(query_segments), or_undefined(segments), or_undefined(key_ranges),
                  or_undefined(alibi), or_undefined(seed)},
                 {scale, causal, std::move(query_offset), std::move(window), softcap, dropout,
                  std::string(backend), with_lse},
                 more...);
  }

  static Result call(const char* name, const CallTensors& x, const Scalars& s, More... more) {
    static const auto kHandle = c10::Dispatcher::singleton()
                                    .findSchemaOrThrow(name, "")
                                    .typed<Signature<Result, More...>>();
    return kHandle.call(x.q, x.k, or_none(x.v), or_none(x.bias), or_none(x.sinks),
                        or_none(x.relative_bias), or_none(x.mask), or_none(x.key_mask),
                        or_none(x.query_segments), or_none(x.key_segments), or_none(x.key_ranges),
                        or_none(x.alibi), or_none(x.seed), s.scale, s.causal, s.query_offset,
                        s.window, s.softcap, s.dropout, s.backend, s.with_lse, more...);
  }
};

/// Calls the forward operator, and gives the output or, without values, the weights.
at::Tensor attention_as_operators(const ops::CallTensors& tensors, const Scalars& scalars);

}  // namespace headwise::python
