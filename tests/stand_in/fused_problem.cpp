#include "stand_in/fused_problem.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

namespace headwise::stand_in {
namespace {

at::Tensor tokens_outermost(const at::Tensor& x, at::ScalarType type) {
  return x.transpose(1, 2).to(type).contiguous().transpose(1, 2);
}

}  // namespace

at::Tensor FusedProblem::for_each_head(const at::Tensor& x) const {
  return x.to(at::kFloat).repeat_interleave(q.size(1) / x.size(1), 1);
}

/// Keys are hidden first and scaled after, so a scale of 0 or less makes NaN of them.
at::Tensor FusedProblem::scores() const {
  at::Tensor products = for_each_head(q).matmul(for_each_head(k).mT());
  if (hidden.defined()) {
    products.masked_fill_(hidden, -std::numeric_limits<double>::infinity());
  }
  products *= static_cast<float>(scale);
  return bias.defined() ? products + bias : products;
}

std::array<at::Tensor, 2> FusedProblem::forward() const {
  const at::Tensor all = scores();
  const at::Tensor blind = all.isneginf().all(-1);
  const at::Tensor lse = all.logsumexp(-1).masked_fill(blind, 0);
  const at::Tensor weights = (all - lse.unsqueeze(-1)).exp();
  const at::Tensor out = (kept.defined() ? weights * kept : weights).matmul(for_each_head(v));
  return {tokens_outermost(out, q.scalar_type()), lse};
}

std::array<at::Tensor, 4> FusedProblem::backward(const at::Tensor& grad_out, const at::Tensor& out,
                                                 const at::Tensor& lse) const {
  const auto after_dropout = [&](const at::Tensor& x) { return kept.defined() ? x * kept : x; };
  const auto summed_by_group = [&](const at::Tensor& x) {
    return tokens_outermost(x.unflatten(1, {k.size(1), -1}).sum(2), q.scalar_type());
  };
  const at::Tensor grad = grad_out.to(at::kFloat);
  const at::Tensor weights = (scores() - lse.unsqueeze(-1)).exp();
  const at::Tensor grad_scores =
      weights * (after_dropout(grad.matmul(for_each_head(v).mT())) - (grad * out).sum(-1, true));
  return {tokens_outermost(grad_scores.matmul(for_each_head(k)) * scale, q.scalar_type()),
          summed_by_group(grad_scores.mT().matmul(for_each_head(q)) * scale),
          summed_by_group(after_dropout(weights).mT().matmul(grad)),
          grad_scores.to(q.scalar_type())};
}

void FusedProblem::hide_outside(std::int64_t first, std::int64_t last) {
  hidden = ~at::ones({q.size(2), k.size(2)}, at::kBool).triu_(first).tril_(last);
}

at::Tensor FusedProblem::uniform(const at::Tensor& seed) const {
  return at::rand({q.size(0), q.size(1), q.size(2), k.size(2)},
                  at::detail::createCPUGenerator(seed.flatten()[0].item<std::int64_t>()));
}

}  // namespace headwise::stand_in
