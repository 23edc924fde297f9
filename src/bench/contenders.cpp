#include "bench/contenders.h"

#include <ATen/ATen.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/transformerlayer.h>

#include "headwise/nn/convert.h"
#include "headwise/nn/module_weights.h"
#include "headwise/nn/transformer_layers.h"
#include "nn/weights/parts.h"
#include "ops/attention/heads.h"
#include "ops/attention/options_as_tensors.h"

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

std::string key_of(const std::string& form, const AttentionOptions& call) {
  return form + (call.backend() == Backend::Reference ? "-reference" : "");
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
          [=](const at::Tensor& x) { return module->forward(x, call); }, gradients,
          key_of("per-head", call)};
}

/// A float mask, because LibTorch's modules add a bool one to the scores as 0 and 1.
at::Tensor libtorch_mask(std::int64_t length, bool causal, const at::Tensor& like) {
  return causal ? at::full({length, length}, ops::kMinusInfinity, like.options()).triu(1)
                : at::Tensor();
}

Contender libtorch_module(const MultiHeadAttention& source, std::int64_t length, bool causal) {
  const at::Tensor& like = source->linear_o->weight;
  torch::nn::MultiheadAttention module(source->options.d_model(), source->options.num_heads());
  module->to(like.device(), like.scalar_type());
  load_module(*module, source->state_dict(WeightLayout::PyTorch));
  const at::Tensor mask = libtorch_mask(length, causal, like);
  const auto forward = [=](const at::Tensor& x) mutable {
    const at::Tensor y = x.transpose(0, 1);  // it is sequence-first
    return std::get<0>(module->forward(y, y, y, {}, /*need_weights=*/false, mask)).transpose(0, 1);
  };
  return {"torch::nn::MultiheadAttention", module.ptr(), forward, gradients_of(*module),
          "libtorch"};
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
  return {"Linear, LibTorch's SDPA, Linear", layers.ptr(), forward, gradients_of(*layers),
          "libtorch-parts"};
}

}  // namespace

Contender fused_contender(const MultiHeadAttention& source, const AttentionOptions& call) {
  const MultiHeadAttention module = copy_of(source);
  return {c10::str("fused, ", backend_name(call.backend())), module.ptr(),
          [=](const at::Tensor& x) { return module->forward(x, call); }, gradients_of(*module),
          key_of("fused", call)};
}

std::vector<Contender> all_contenders(const MultiHeadAttention& source, std::int64_t length,
                                      bool causal) {
  const std::int64_t head_width = source->options.d_model() / source->options.num_heads();
  const at::Tensor like = source->linear_o->weight.new_empty({length, head_width}).requires_grad_();
  const Backend chosen =
      choose_backend(like, like, like, AttentionOptions().causal(causal)).backend;
  const auto reference = AttentionOptions().causal(causal).backend(Backend::Reference);
  const auto fast = AttentionOptions().causal(causal).backend(
      chosen == Backend::Reference ? Backend::Torch : chosen);
  return {per_head_contender(source, reference),   per_head_contender(source, fast),
          fused_contender(source, reference),      fused_contender(source, fast),
          libtorch_module(source, length, causal), libtorch_parts(source, causal)};
}

std::vector<Contender> layer_contenders(const ModuleCase& problem) {
  const auto no_gradients = [] { return std::vector<at::Tensor>(); };
  torch::nn::TransformerEncoderLayer theirs(
      torch::nn::TransformerEncoderLayerOptions(problem.width, problem.heads)
          .dim_feedforward(problem.feedforward)
          .dropout(problem.dropout));
  theirs->to(problem.device, problem.type);

  std::vector<Contender> contenders;
  for (const auto& [name, form] :
       {std::pair{"fused", AttentionForm::Fused}, {"per-head", AttentionForm::PerHead}}) {
    TransformerEncoderLayer ours(TransformerLayerOptions(problem.width, problem.heads)
                                     .dim_feedforward(problem.feedforward)
                                     .dropout(problem.dropout)
                                     .attention(form));
    ours->to(problem.device, problem.type);
    load_module(*ours, nn::copies_of(nn::parts_of(*theirs)));
    const auto call = AttentionOptions().causal(problem.causal);
    contenders.push_back({c10::str(name, " layer"), ours.ptr(),
                          [=](const at::Tensor& x) { return ours->forward(x, call); }, no_gradients,
                          name});
  }
  const at::Tensor mask = libtorch_mask(problem.length, problem.causal, theirs->linear1->weight);
  const auto forward = [=](const at::Tensor& x) mutable {
    return theirs(x.transpose(0, 1), mask).transpose(0, 1);
  };
  contenders.push_back(
      {"torch::nn::TransformerEncoderLayer", theirs.ptr(), forward, no_gradients, "libtorch"});
  return contenders;
}

}  // namespace headwise::bench
