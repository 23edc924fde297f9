#include "headwise/nn/per_head_attention.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "nn/inputs.h"
#include "nn/linear.h"
#include "nn/module_options.h"

namespace headwise {
namespace {

constexpr const char* kPerHeadName = "headwise::PerHeadMultiHeadAttention";

/// The heads have their own options, so an edit of the module's dropout reaches them with the call.
AttentionOptions for_head(const PerHeadMultiHeadAttentionImpl& module, AttentionOptions call,
                          std::int64_t h) {
  const double dropout = module.options.dropout();
  nn::check_unchanged(kPerHeadName, module.options,
                      MultiHeadAttentionOptions(module.built()).dropout(dropout), "dropout");
  if (!call.has_dropout() && dropout != module.built().dropout()) {
    call.dropout(dropout);
  }
  return nn::with_each_tensor(call, [&](const char* name, const at::Tensor& option) {
    return nn::for_one_head(name, option, h, module.options.num_heads());
  });
}

}  // namespace

PerHeadMultiHeadAttentionImpl::PerHeadMultiHeadAttentionImpl(
    const MultiHeadAttentionOptions& module_options)
    : MultiHeadAttentionBase(module_options) {
  TORCH_CHECK(options.num_kv_heads() == options.num_heads(), kPerHeadName,
              ": each head has its own keys and values, so num_kv_heads must be ",
              options.num_heads(), ", but is ", nn::filled(options.num_kv_heads()),
              "; use MultiHeadAttention for grouped heads");
  TORCH_CHECK(!options.qk_gain(), kPerHeadName,
              ": its heads share no parameter; use MultiHeadAttention for qk_gain");
  PerHeadMultiHeadAttentionImpl::reset();
}

void PerHeadMultiHeadAttentionImpl::reset() {
  const auto head_options = AttentionHeadOptions(options.d_model(), nn::filled(options.d_k()))
                                .d_v(options.d_v())
                                .kdim(options.kdim())
                                .vdim(options.vdim())
                                .bias(options.bias())
                                .dropout(options.dropout())
                                .rotary(options.rotary())
                                .qk_norm(options.qk_norm());
  heads = register_module("heads", torch::nn::ModuleList());
  for (std::int64_t h = 0; h < options.num_heads(); ++h) {
    heads->push_back(AttentionHead(head_options));
  }
  linear_o =
      register_module("linear_o", nn::make_linear(options.num_heads() * nn::filled(options.d_v()),
                                                  options.d_model(), nn::has_output_bias(options)));
}

void PerHeadMultiHeadAttentionImpl::reset_parameters() {
  for (std::int64_t h = 0; h < options.num_heads(); ++h) {
    head(h)->reset_parameters();
  }
  linear_o->reset_parameters();
}

at::Tensor PerHeadMultiHeadAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key,
                                                  const at::Tensor& value,
                                                  const AttentionOptions& call) const {
  std::vector<at::Tensor> outputs(options.num_heads());
  for (std::int64_t h = 0; h < options.num_heads(); ++h) {
    // Each head checks the inputs, projects them and attends: [B,L,E] -> [B,L,d_v].
    outputs[h] = head(h)->forward(query, key, value, for_head(*this, call, h));
  }
  const at::Tensor concatenated = at::cat(outputs, -1);  // [B,L,H*d_v]
  return nn::project(linear_o, gated(concatenated));     // [B,L,E]
}

at::Tensor PerHeadMultiHeadAttentionImpl::weights(const at::Tensor& query, const at::Tensor& key,
                                                  const AttentionOptions& call) const {
  std::vector<at::Tensor> of_heads(options.num_heads());
  for (std::int64_t h = 0; h < options.num_heads(); ++h) {
    of_heads[h] = head(h)->weights(query, key, for_head(*this, call, h));
  }
  return at::stack(of_heads, -3);
}

AttentionHead PerHeadMultiHeadAttentionImpl::head(std::int64_t index) const {
  TORCH_CHECK(index >= 0 && index < options.num_heads(), kPerHeadName, ": the heads are 0 to ",
              options.num_heads() - 1, ", but head ", index, " was asked for");
  return heads->ptr<AttentionHeadImpl>(index);
}

Projections::Stored PerHeadMultiHeadAttentionImpl::stored(Projection projection) const {
  if (projection == Projection::Output) {
    return {{linear_o->weight}, nn::if_defined(linear_o->bias), options.num_heads()};
  }
  Stored all{.heads = options.num_heads()};
  for (std::int64_t h = 0; h < options.num_heads(); ++h) {
    const AttentionHead one = head(h);
    const auto layer =
        std::array{one->linear_q, one->linear_k, one->linear_v}.at(static_cast<int>(projection));
    all.weights.push_back(layer->weight);
    if (options.bias()) {
      all.biases.push_back(layer->bias);
    }
  }
  return all;
}

void PerHeadMultiHeadAttentionImpl::save(torch::serialize::OutputArchive& archive) const {
  Module::save(archive);
  save_gate(archive);
}

void PerHeadMultiHeadAttentionImpl::load(torch::serialize::InputArchive& archive) {
  Module::load(archive);
  load_gate(archive);
}

void PerHeadMultiHeadAttentionImpl::pretty_print(std::ostream& stream) const {
  stream << kPerHeadName << "(d_model=" << options.d_model()
         << ", num_heads=" << options.num_heads();
  nn::print_options(stream, options);
  stream << ')';
}

}  // namespace headwise
