#include "ops/layers/cast_weights.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty_like.h>

#include "ops/autocast.h"
#include "ops/layers/fused.h"

namespace headwise::ops {
namespace {

thread_local const CastWeights* innermost = nullptr;

Tensors cast_together(const Tensors& all, at::ScalarType type) {
  const at::NoGradGuard no_gradients;
  Tensors casts;
  Tensors sources;
  Tensors targets;
  for (const at::Tensor& x : all) {
    casts.push_back(
        x.defined() ? targets.emplace_back(at::empty_like(sources.emplace_back(x), type)) : x);
  }
  at::_foreach_copy_(targets, sources);
  return casts;
}

}  // namespace

bool CastWeights::takes(const at::Tensor& weight) {
  return weight.defined() && weight.is_cuda() && weight.scalar_type() == at::kFloat &&
         autocast_type(weight) != at::kFloat && is_plain(weight) && records_gradients(weight);
}

at::Tensor CastWeights::of(const at::Tensor& weight) {
  const bool is_cast =
      innermost != nullptr && innermost->copies_.contains(weight.unsafeGetTensorImpl());
  return is_cast ? innermost->copies_.at(weight.unsafeGetTensorImpl()) : weight;
}

CastWeights::CastWeights(Tensors weights) : outer_(innermost) {
  std::erase_if(weights, [](const at::Tensor& weight) { return !takes(weight); });
  if (!weights.empty()) {
    const at::ScalarType type = autocast_type(weights[0]);
    const auto formula = [type](Tensors t) {
      std::ranges::transform(t, t.begin(), [&](const at::Tensor& x) { return x.to(type); });
      return t;
    };
    const auto backward = [](const Tensors& /*saved*/, const Tensors& grads,
                             const std::vector<bool>& /*needed*/) {
      return cast_together(grads, at::kFloat);
    };
    const Tensors copies = attach_layer({"CastWeightsBackward", weights, formula, backward},
                                        cast_together(weights, type));
    for (std::size_t i = 0; i < weights.size(); ++i) {
      copies_[weights[i].unsafeGetTensorImpl()] = copies[i];
    }
  }
  innermost = this;
}

CastWeights::~CastWeights() { innermost = outer_; }

}  // namespace headwise::ops
