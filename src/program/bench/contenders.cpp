#include "program/bench/contenders.h"

#include <ATen/ATen.h>
#include <torch/nn/modules/activation.h>

#include "headwise/nn/convert.h"
#include "nn/weights/parts.h"
#include "ops/attention/heads.h"
#include "ops/attention/terms.h"

namespace headwise::bench {
namespace {

std::function<std::vector<at::Tensor>()> gradients_of(const torch::nn::Module& module) {
  return [parameters = module.parameters()] {
    std::vector<at::Tensor> gradients = parameters;
    for (at::Tensor& each : gradients) {
      each = at::Tensor(each.grad());
    }
    return gradients;
  };
}

MultiHeadAttention copy_of(const MultiHeadAttention& source) {
  return std::dynamic_pointer_cast<MultiHeadAttentionImpl>(source->clone());
}

Contender per_head_contender(const MultiHeadAttention& source, const AttentionOptions& call) {
  const PerHeadMultiHeadAttention module = to_per_head(source);
  const auto gradients = [=] {
    using enum Projection;
    return std::vector{
        at::cat({module->weight_grad(Query), module->weight_grad(Key), module->weight_grad(Value)}),
        at::cat({module->bias_grad(Query), module->bias_grad(Key), module->bias_grad(Value)}),
        module->weight_grad(Output), module->bias_grad(Output)};
  };
  return {c10::str("per-head, ", backend_name(call.backend())), module.ptr(),
          [=](const at::Tensor& x) { return module->forward(x, call); }, gradients};
}

Contender libtorch_module(const MultiHeadAttention& source, std::int64_t length, bool causal) {
  const at::Tensor& like = source->linear_o->weight;
  torch::nn::MultiheadAttention module(source->options.d_model(), source->options.num_heads());
  module->to(like.device(), like.scalar_type());
  nn::load_parts("torch::nn::MultiheadAttention", nn::parts_of(*module),
                 source->state_dict(WeightLayout::PyTorch));
  // A float mask, because this module adds a bool one to the scores as 0 and 1.
  const at::Tensor mask =
      causal ? at::full({length, length}, ops::kMinusInfinity, like.options()).triu(1)
             : at::Tensor();
  const auto forward = [=](const at::Tensor& x) mutable {
    const at::Tensor y = x.transpose(0, 1);  // it is sequence-first
    return std::get<0>(module->forward(y, y, y, {}, /*need_weights=*/false, mask)).transpose(0, 1);
  };
  return {"torch::nn::MultiheadAttention", module.ptr(), forward, gradients_of(*module)};
}

Contender libtorch_parts(const MultiHeadAttention& source, bool causal) {
  MultiHeadAttention layers = copy_of(source);  // only its two Linear layers are used
  const auto forward = [=](const at::Tensor& x) mutable {
    std::vector<at::Tensor> qkv = layers->linear_qkv(x).chunk(3, -1);
    for (at::Tensor& part : qkv) {
      part = ops::split_heads(part, layers->options.num_heads());
    }
    return layers->linear_o(ops::concatenate_heads(
        at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], std::nullopt, 0, causal)));
  };
  return {"Linear, LibTorch's SDPA, Linear", layers.ptr(), forward, gradients_of(*layers)};
}

}  // namespace

Contender fused_contender(const MultiHeadAttention& source, const AttentionOptions& call) {
  const MultiHeadAttention module = copy_of(source);
  return {c10::str("fused, ", backend_name(call.backend())), module.ptr(),
          [=](const at::Tensor& x) { return module->forward(x, call); }, gradients_of(*module)};
}

std::vector<Contender> all_contenders(const MultiHeadAttention& source, std::int64_t length,
                                      bool causal) {
  const at::Tensor& like = source->linear_o->weight;
  const Backend chosen = choose_backend(like, like, like).backend;
  const auto reference = AttentionOptions().causal(causal).backend(Backend::Reference);
  const auto fast = AttentionOptions().causal(causal).backend(
      chosen == Backend::Reference ? Backend::Torch : chosen);
  return {per_head_contender(source, reference),   per_head_contender(source, fast),
          fused_contender(source, reference),      fused_contender(source, fast),
          libtorch_module(source, length, causal), libtorch_parts(source, causal)};
}

}  // namespace headwise::bench
