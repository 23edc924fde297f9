// A call with `Feature::Lse` has one result like any other: the output, in `sum_type()`, with each
// query's log-sum-exp as one more column. So autograd, blocks and transforms need no second case.
#pragma once

#include "ops/attention/call.h"

namespace headwise::ops {

/// From the log-sum-exp [B,H,L] of the call's own scores to the caller's, which has ALiBi's gap.
inline at::Tensor with_alibi_gap(const Call& call, const at::Tensor& lse) {
  return call.alibi_gap == 0 ? lse : lse.sub(call.alibi.view({-1, 1}), std::abs(call.alibi_gap));
}

/// Views of the two parts of such a result or of its gradient. Any other call has no `lse`.
inline AttentionWithLse parts_of(const Call& call, const at::Tensor& result) {
  if (!call.gives_lse()) {
    return {result};
  }
  return {result.slice(-1, 0, -1), result.select(-1, -1)};
}

/// The two as the caller with these queries gets them, each in memory of its own.
AttentionWithLse taken_apart(const at::Tensor& q, const at::Tensor& result);

/// `attention`, or such a result.
at::Tensor attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                  const AttentionOptions& options, bool with_lse);

}  // namespace headwise::ops
