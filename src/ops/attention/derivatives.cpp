// A name that ends in `_dot` is a tangent. Each head has its own keys and values here.
#include "ops/attention/derivatives.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "ops/attention/lse.h"
#include "ops/attention/options_as_tensors.h"
#include "ops/attention/reference.h"
#include "ops/autocast.h"

namespace headwise::ops {
namespace {

at::Tensor row_sums(const at::Tensor& x) { return x.sum(-1, /*keepdim=*/true); }

/// The inputs or their tangents, as the formula's products take them.
struct Factors {
  at::Tensor q;  // [B,H,L,D], times the scale
  at::Tensor k;  // [B,H,S,D]
  at::Tensor v;  // [B,H,S,Dv]
};

/// The formula at one call's inputs, and the steps that its derivatives share.
struct Point {
  explicit Point(const Call& at_call)
      : call(at_call),
        types_are_settled(call.q.device().type(), std::nullopt),
        x(factors(call.trainables())),
        weights(formula(call.without_values()).weights) {
    if (call.softcap != 0) {
      tanh = (x.q.matmul(x.k.mT()) / call.softcap).tanh();
    }
    if (call.dropout > 0 && call.v.defined()) {
      dropped = dropped_weights(call);
    }
  }

  Factors factors(Trainables given) const {
    const Trainables inputs = call.trainables();
    for (const Trainable i : {kQ, kK, kV}) {
      given[i] = given[i].defined() || !inputs[i].defined() ? given[i] : at::zeros_like(inputs[i]);
    }
    return {given[kQ].to(call.sum_type()) * call.scale, for_each_query_head(call, given[kK]),
            for_each_query_head(call, given[kV])};
  }

  at::Tensor through_softcap(const at::Tensor& y) const {
    return tanh.defined() ? y * (1 - tanh * tanh) : y;
  }

  /// The softmax's Jacobian is symmetric, so this serves tangents and gradients.
  at::Tensor through_softmax(const at::Tensor& y) const {
    return weights * (y - row_sums(weights * y));
  }

  at::Tensor through_dropout(const at::Tensor& y) const {
    return dropped.defined() ? y.masked_fill(dropped, 0) / (1 - call.dropout) : y;
  }

  at::Tensor products_dot(const Factors& dot) const {
    return dot.q.matmul(x.k.mT()) + x.q.matmul(dot.k.mT());
  }

  /// What belongs to a hidden key, such as a derivative at -inf, need not be finite.
  at::Tensor where_seen(const at::Tensor& y) const { return at::where(weights == 0, 0, y); }

  /// Raising the sink is lowering every score, and raising the log-sum-exp.
  at::Tensor scores_dot(const at::Tensor& of_products, const Trainables& tangents) const {
    at::Tensor sum = through_softcap(of_products);
    if (tangents[kBias].defined()) {
      sum = sum + where_seen(tangents[kBias].to(call.sum_type()));
    }
    if (tangents[kRelativeBias].defined()) {
      sum = sum + where_seen(Diagonals(call).spread(tangents[kRelativeBias]));
    }
    return tangents[kSinks].defined() ? sum - tangents[kSinks].reshape({1, -1, 1, 1}) : sum;
  }

  /// `y` [B,H,L,1] without the queries whose sink is -inf and which see no key.
  at::Tensor where_lse_is_finite(const at::Tensor& y) const {
    const at::Tensor no_sink = call.sinks.isneginf().reshape({1, -1, 1, 1});
    return at::where(no_sink & (row_sums(weights) == 0), 0, y);
  }

  /// The scores' gradient, divided by the weights.
  at::Tensor centered(const at::Tensor& weights_grad, const at::Tensor& lse_grad) const {
    const at::Tensor difference = weights_grad - row_sums(weights * weights_grad);
    return lse_grad.defined() ? difference + where_seen(lse_grad.unsqueeze(-1)) : difference;
  }

  at::Tensor weights_grad(const at::Tensor& grad_out, const at::Tensor& v) const {
    return through_dropout(grad_out.matmul(v.mT()));
  }

  /// From the gradients of the factors and of the scores to those of the call's inputs.
  Trainables gradients(const Factors& of_factors, const at::Tensor& of_scores,
                       const Trainables& like, const at::Tensor& of_lse = {}) const {
    const auto for_each_kv_head = [&](const at::Tensor& grad) {
      const std::int64_t group = call.heads() / call.kv_heads();
      const at::Tensor groups = grad.reshape_symint(
          {call.batch(), call.kv_heads(), group, call.keys(), grad.sym_size(3)});
      return without_padding(call, groups.sum(2));
    };
    Trainables grads{of_factors.q * call.scale, for_each_kv_head(of_factors.k),
                     like[kV].defined() ? for_each_kv_head(of_factors.v) : at::Tensor(), of_scores,
                     like[kSinks].defined() ? -of_scores.sum({0, 2, 3}) : at::Tensor()};
    if (like[kSinks].defined() && of_lse.defined()) {
      grads[kSinks] = grads[kSinks] + where_lse_is_finite(of_lse.unsqueeze(-1)).sum({0, 2, 3});
    }
    if (like[kRelativeBias].defined()) {
      grads[kRelativeBias] = Diagonals(call).summed_like(call.relative_bias, of_scores);
    }
    for (std::size_t i = 0; i < grads.size(); ++i) {
      grads[i] = like[i].defined()
                     ? at::sum_to(grads[i], like[i].sym_sizes()).to(like[i].scalar_type())
                     : at::Tensor();
    }
    return grads;
  }

  const Call& call;
  AutocastScope types_are_settled;
  Factors x;
  at::Tensor weights;  // [B,H,L,S], as are the next two where their options are in use
  at::Tensor tanh;
  at::Tensor dropped;
};

}  // namespace

at::Tensor reference_tangent(const Call& call, const Trainables& tangents) {
  const Point p(call);
  const Factors dot = p.factors(tangents);
  const at::Tensor scores_dot = p.scores_dot(p.products_dot(dot), tangents);
  at::Tensor result_dot = p.through_softmax(scores_dot);
  if (call.v.defined()) {
    result_dot =
        p.through_dropout(result_dot).matmul(p.x.v) + p.through_dropout(p.weights).matmul(dot.v);
  }
  if (call.gives_lse()) {
    at::Tensor lse_dot = row_sums(p.weights * scores_dot);
    if (tangents[kSinks].defined()) {
      lse_dot = lse_dot + p.where_lse_is_finite(tangents[kSinks].reshape({1, -1, 1, 1}));
    }
    result_dot = at::cat({result_dot, lse_dot}, -1);
  }
  return result_dot.to(call.result_type());
}

Trainables reference_gradients(const Call& call, const at::Tensor& grad_out,
                               const Trainables& like) {
  const Point p(call);
  const auto [g, lse_grad] = parts_of(call, grad_out.to(call.sum_type()));
  const at::Tensor scores_grad =
      p.weights * p.centered(call.v.defined() ? p.weights_grad(g, p.x.v) : g, lse_grad);
  const at::Tensor products_grad = p.through_softcap(scores_grad);
  return p.gradients({products_grad.matmul(p.x.k), products_grad.mT().matmul(p.x.q),
                      call.v.defined() ? p.through_dropout(p.weights).mT().matmul(g) : call.v},
                     scores_grad, like, lse_grad);
}

// `reference_gradients`, differentiated line by line.
Trainables hessian_product(const Call& call, const at::Tensor& grad_out, const Trainables& tangents,
                           const Trainables& like) {
  const Point p(call);
  const Factors dot = p.factors(tangents);
  const at::Tensor products_dot = p.products_dot(dot);
  const at::Tensor weights_dot = p.through_softmax(p.scores_dot(products_dot, tangents));

  const auto [g, lse_grad] = parts_of(call, grad_out.to(call.sum_type()));
  const at::Tensor weights_grad = call.v.defined() ? p.weights_grad(g, p.x.v) : g;
  const at::Tensor centered = p.centered(weights_grad, lse_grad);
  at::Tensor scores_grad_dot =
      weights_dot * centered - p.weights * row_sums(weights_dot * weights_grad);
  if (call.v.defined()) {
    scores_grad_dot = scores_grad_dot + p.through_softmax(p.weights_grad(g, dot.v));
  }

  const at::Tensor products_grad = p.through_softcap(p.weights * centered);
  at::Tensor products_grad_dot = p.through_softcap(scores_grad_dot);
  if (p.tanh.defined()) {
    products_grad_dot =
        products_grad_dot - products_grad * p.tanh * products_dot * (2 / call.softcap);
  }
  return p.gradients({products_grad_dot.matmul(p.x.k) + products_grad.matmul(dot.k),
                      products_grad_dot.mT().matmul(p.x.q) + products_grad.mT().matmul(dot.q),
                      call.v.defined() ? p.through_dropout(weights_dot).mT().matmul(g) : call.v},
                     scores_grad_dot, like);
}

}  // namespace headwise::ops
