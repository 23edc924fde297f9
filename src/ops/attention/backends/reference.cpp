#include "ops/attention/backends/reference.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "ops/attention/backends/terms.h"

namespace headwise::ops {
namespace {

/// Keys or values, [B,G,S,*] -> [B,H,S,*].
at::Tensor for_each_query_head(const Call& call, const at::Tensor& x) {
  return repeat_kv_heads(call, without_padding(call, x).to(call.sum_type()));
}

}  // namespace

at::Tensor reference_scores(const Call& call) {
  const at::Tensor q = call.q.to(call.sum_type());
  at::Tensor scores = (q * call.scale).matmul(for_each_query_head(call, call.k).mT());
  if (call.softcap != 0) {
    scores = call.softcap * (scores / call.softcap).tanh();
  }
  if (const at::Tensor bias = total_bias(call); bias.defined()) {
    scores = scores + bias;
  }
  const at::Tensor hidden = hidden_keys(call);
  return hidden.defined() ? scores.masked_fill(hidden, kMinusInfinity) : scores;
}

at::Tensor reference_weights(const Call& call) {
  at::Tensor scores = reference_scores(call);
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

at::Tensor reference_attention(const Call& call) {
  at::Tensor weights = reference_weights(call);
  if (call.dropout > 0) {
    weights = weights.masked_fill(dropped_weights(call), 0) / (1 - call.dropout);
  }
  return weights.matmul(for_each_query_head(call, call.v)).to(call.q.scalar_type());
}

}  // namespace headwise::ops
