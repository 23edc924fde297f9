#include "ops/attention/reference.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "ops/attention/lse.h"
#include "ops/attention/options_as_tensors.h"
#include "ops/node.h"

namespace headwise::ops {
namespace {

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

/// LibTorch's softmax computes its tangent in place, which then has no gradient.
at::Tensor softmax_of_rows(const at::Tensor& scores) {
  if (!has_tangent(scores) || scores.sym_numel() == 0) {
    return scores.softmax(-1);
  }
  const at::Tensor powers = (scores - scores.detach().amax(-1, /*keepdim=*/true)).exp();
  return powers / powers.sum(-1, /*keepdim=*/true);
}

/// A sink is one more key, whose weight is thrown away.
at::Tensor with_sinks(const Call& call, const at::Tensor& scores) {
  if (!call.sinks.defined()) {
    return scores;
  }
  const auto [batch, heads, queries, keys] = call.score_sizes();
  const at::Tensor sinks = call.sinks.reshape({1, -1, 1, 1});
  return at::cat({scores, sinks.expand_symint({batch, heads, queries, 1})}, -1);
}

/// LibTorch's own has no derivative at -inf, and its tangent cannot be differentiated again.
at::Tensor log_sum_exp(const at::Tensor& scores) {
  const at::Tensor blind = scores.isneginf().all(-1);
  const at::Tensor shift = scores.detach().logsumexp(-1).masked_fill(blind, 0);
  const at::Tensor sum = (scores - shift.unsqueeze(-1)).exp().sum(-1).masked_fill(blind, 1);
  return (shift + sum.log()).masked_fill(blind, kMinusInfinity);
}

at::Tensor softmax_over_keys(const Call& call, at::Tensor scores) {
  const c10::SymInt keys = call.k.sym_size(2);
  scores = with_sinks(call, scores);
  if (!call.may_hide_a_whole_row()) {
    return softmax_of_rows(scores).narrow_symint(-1, 0, keys);
  }
  // The softmax of a row that sees nothing would be NaN, and so would its gradient.
  const at::Tensor blind = scores.isneginf().all(-1, /*keepdim=*/true);
  return softmax_of_rows(scores.masked_fill(blind, 0))
      .masked_fill(blind, 0)
      .narrow_symint(-1, 0, keys);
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

at::Tensor result_of(const Call& call, const FormulaSteps& steps) {
  if (!call.gives_lse()) {
    return (call.v.defined() ? steps.output : steps.weights).to(call.q.scalar_type());
  }
  const at::Tensor lse = with_alibi_gap(call, log_sum_exp(with_sinks(call, steps.scores)));
  return at::cat({steps.output, lse.unsqueeze(-1)}, -1);
}

}  // namespace headwise::ops
