#include "ops/attention/reference.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "ops/attention/terms.h"

namespace headwise::ops {
namespace {

/// Keys or values, [B,G,S,*] -> [B,H,S,*].
at::Tensor for_each_query_head(const Call& call, const at::Tensor& x) {
  return x.defined() ? repeat_kv_heads(call, without_padding(call, x).to(call.sum_type())) : x;
}

at::Tensor capped_biased_and_masked(const Call& call, at::Tensor scores) {
  if (call.softcap != 0) {
    scores = call.softcap * (scores / call.softcap).tanh();
  }
  if (const at::Tensor bias = total_bias(call); bias.defined()) {
    scores = scores + bias;
  }
  const at::Tensor hidden = hidden_keys(call);
  return hidden.defined() ? scores.masked_fill(hidden, kMinusInfinity) : scores;
}

at::Tensor softmax_over_keys(const Call& call, at::Tensor scores) {
  if (call.sinks.defined()) {  // one more key, whose weight is thrown away
    const at::Tensor sinks = call.sinks.view({1, -1, 1, 1});
    scores = at::cat({scores, sinks.expand({call.batch(), -1, call.queries(), 1})}, -1);
  }
  if (!call.may_hide_a_whole_row()) {
    return scores.softmax(-1).narrow(-1, 0, call.keys());
  }
  // The softmax of a row that sees nothing would be NaN, and so would its gradient.
  const at::Tensor blind = scores.isneginf().all(-1, /*keepdim=*/true);
  return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).narrow(-1, 0, call.keys());
}

at::Tensor after_dropout(const Call& call, const at::Tensor& weights) {
  return call.dropout > 0 ? weights.masked_fill(dropped_weights(call), 0) / (1 - call.dropout)
                          : weights;
}

}  // namespace

FormulaSteps formula(const Call& call) {
  const at::Tensor q = call.q.to(call.sum_type());         // [B,H,L,D]
  const at::Tensor k = for_each_query_head(call, call.k);  // [B,H,S,D]
  const at::Tensor v = for_each_query_head(call, call.v);  // [B,H,S,Dv]

  // With no option set, the scale is 1 / sqrt(d_k), and the helpers add nothing to the formula.
  const at::Tensor scores = capped_biased_and_masked(call, (q * call.scale).matmul(k.mT()));
  const at::Tensor weights = softmax_over_keys(call, scores);
  return {scores, weights, v.defined() ? after_dropout(call, weights).matmul(v) : v};
}

}  // namespace headwise::ops
