#include "headwise/nn/multi_head_attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/ones_like.h>

#include "nn/inputs.h"
#include "nn/linear.h"
#include "nn/module_options.h"
#include "nn/query_key.h"
#include "nn/weights/parts.h"
#include "ops/attention/heads.h"
#include "ops/layers/queries_and_keys.h"

namespace headwise {
namespace {

constexpr const char* kFusedName = "headwise::MultiHeadAttention";

ops::QkvHeads qkv_heads(const MultiHeadAttentionOptions& options) {
  const std::int64_t d_k = nn::filled(options.d_k());
  const std::int64_t kv_heads = nn::filled(options.num_kv_heads());
  return {{{options.num_heads(), d_k}, {kv_heads, d_k}, {kv_heads, nn::filled(options.d_v())}}};
}

/// The output widths of W_Q, W_K and W_V.
std::array<std::int64_t, 3> projected_widths(const MultiHeadAttentionOptions& options) {
  const auto [q, k, v] = qkv_heads(options);
  return {q.count * q.width, k.count * k.width, v.count * v.width};
}

/// The options as `attention` takes them beside 4-D tensors.
AttentionOptions for_heads(const MultiHeadAttentionImpl& module, const at::Tensor& query,
                           const AttentionOptions& call) {
  nn::check_unchanged(kFusedName, module.options, nn::with_steps_of(module.options, module.built()),
                      "dropout, rotary and qk_norm");
  TORCH_CHECK(module.options.qk_norm() || !module.options.qk_gain(), kFusedName,
              ": qk_gain needs qk_norm");
  return nn::with_each_tensor(
      nn::with_dropout(call, module.is_training(), module.options.dropout()),
      [&](const char* name, const at::Tensor& option) {
        return nn::for_all_heads(name, option, /*batched=*/query.dim() != 2);
      });
}

/// The layers that hold W_Q, W_K and W_V.
std::array<torch::nn::Linear, 3> input_layers(const MultiHeadAttentionImpl& module) {
  const torch::nn::Linear& all = module.linear_qkv;
  return all ? std::array{all, all, all}
             : std::array{module.linear_q, module.linear_k, module.linear_v};
}

nn::Inputs checked(const MultiHeadAttentionImpl& module, nn::Inputs given) {
  given.call = for_heads(module, given.query, given.call);
  return nn::checked_inputs(kFusedName, given, input_layers(module));
}

at::Tensor batched(const at::Tensor& x) { return x.dim() == 2 ? x.unsqueeze(0) : x; }

at::Tensor project_alone(const MultiHeadAttentionImpl& module, Projection projection,
                         const at::Tensor& input) {
  const auto [weights, biases, heads] = nn::Storage::of(module, projection);
  const at::Tensor bias = biases.empty() ? at::Tensor() : biases[0];
  return ops::split_heads(ops::linear(batched(input), weights[0], bias), heads);
}

/// With a gain; the norm that has none goes with the rotation.
at::Tensor normed_with(const at::Tensor& gain, const at::Tensor& heads) {
  return gain.defined() ? ops::rms_normed(heads) * gain.to(heads.scalar_type()) : heads;
}

/// query W_Q, key W_K and value W_V, as [B,heads,L,width], with any norm and rotary positions.
/// Self-attention takes one product.
ops::Qkv project(const MultiHeadAttentionImpl& module, nn::Inputs& x,
                 const KeyValueCache* cache = nullptr) {
  const MultiHeadAttentionOptions& options = module.options;
  ops::Qkv all;
  if (module.linear_qkv && x.query.is_same(x.key) && x.key.is_same(x.value)) {
    const at::Tensor projection = nn::project(module.linear_qkv, batched(x.query));
    if (!options.qk_gain()) {
      return nn::split_normed_and_rotated(projection, qkv_heads(options), options.qk_norm(),
                                          options.rotary(), x.call, cache);
    }
    all = ops::split_projection(projection, qkv_heads(options));
  } else {
    all = {project_alone(module, Projection::Query, x.query),
           project_alone(module, Projection::Key, x.key),
           x.value.defined() ? project_alone(module, Projection::Value, x.value) : x.value};
  }
  const auto [q, k] = nn::normed_and_rotated(
      normed_with(module.q_gain, all[0]), normed_with(module.k_gain, all[1]),
      options.qk_norm() && !options.qk_gain(), options.rotary(), x.call, cache);
  return {q, k, all[2]};
}

/// One input's projection as [B,heads,L,width], for attention over a projected memory.
at::Tensor heads_of(const MultiHeadAttentionImpl& module, Projection projection, const char* name,
                    const at::Tensor& input) {
  const MultiHeadAttentionOptions& options = module.options;
  TORCH_CHECK(!options.rotary(), kFusedName,
              ": rotary positions are for self-attention, so it takes no projected memory");
  const at::Tensor& weight = input_layers(module).at(static_cast<int>(projection))->weight;
  nn::check_input(kFusedName, name, input, weight.size(1), weight);
  at::Tensor heads = project_alone(module, projection, input);
  if (!options.qk_norm() || projection == Projection::Value) {
    return heads;
  }
  const at::Tensor& gain = projection == Projection::Query ? module.q_gain : module.k_gain;
  return gain.defined() ? normed_with(gain, heads) : ops::rms_normed(heads);
}

/// `result` without a batch dimension, if `input` had none.
at::Tensor batched_like(const at::Tensor& input, const at::Tensor& result) {
  return input.dim() == 2 ? result.squeeze(0) : result;
}

}  // namespace

MultiHeadAttentionImpl::MultiHeadAttentionImpl(const MultiHeadAttentionOptions& module_options)
    : MultiHeadAttentionBase(module_options) {
  MultiHeadAttentionImpl::reset();
}

void MultiHeadAttentionImpl::reset() {
  const auto add = [&](const char* name, std::int64_t in, std::int64_t out) {
    return register_module(name, nn::make_linear(in, out, options.bias()));
  };
  const auto [q, k, v] = projected_widths(options);
  if (options.kdim() == options.d_model() && options.vdim() == options.d_model()) {
    linear_qkv = add("linear_qkv", options.d_model(), q + k + v);
  } else {
    linear_q = add("linear_q", options.d_model(), q);
    linear_k = add("linear_k", nn::filled(options.kdim()), k);
    linear_v = add("linear_v", nn::filled(options.vdim()), v);
  }
  linear_o =
      register_module("linear_o", nn::make_linear(options.num_heads() * nn::filled(options.d_v()),
                                                  options.d_model(), nn::has_output_bias(options)));
  if (options.qk_gain()) {
    q_gain = register_parameter("q_gain", at::ones({nn::filled(options.d_k())}));
    k_gain = register_parameter("k_gain", at::ones_like(q_gain));
  }
}

void MultiHeadAttentionImpl::reset_parameters() {
  for (torch::nn::Linear layer : {linear_qkv, linear_q, linear_k, linear_v, linear_o}) {
    if (layer) {
      layer->reset_parameters();
    }
  }
  nn::reset_gains(*this);
}

at::Tensor MultiHeadAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value,
                                           const AttentionOptions& call) const {
  nn::Inputs x = checked(*this, {query, key, value, call});
  const auto [q, k, v] = project(*this, x);                                // [B,H,L,d_k], ...
  const at::Tensor heads = attention(q, k, v, x.call);                     // [B,H,L,d_v]
  const at::Tensor concatenated = ops::concatenate_heads(heads);           // [B,L,H*d_v]
  return batched_like(query, nn::project(linear_o, gated(concatenated)));  // [B,L,E]
}

at::Tensor MultiHeadAttentionImpl::forward(const at::Tensor& x, KeyValueCache& cache,
                                           const AttentionOptions& call) const {
  nn::Inputs inputs = checked(*this, {x, x, x, call});
  TORCH_CHECK(batched(x).size(0) == cache.options().batch(), kFusedName,
              ": the cache holds a batch of ", cache.options().batch(), ", but x is ", x.sizes());
  const auto [q, k, v] = project(*this, inputs, &cache);
  const at::Tensor concatenated = ops::concatenate_heads(cache.attend(q, k, v, inputs.call));
  return batched_like(x, nn::project(linear_o, gated(concatenated)));
}

KeyValueCache MultiHeadAttentionImpl::make_cache(const KeyValueCacheOptions& cache_options) const {
  return {cache_options, nn::filled(options.num_kv_heads()), nn::filled(options.d_k()),
          nn::filled(options.d_v()), linear_o->weight.options()};
}

ProjectedMemory MultiHeadAttentionImpl::project_memory(const at::Tensor& key,
                                                       const at::Tensor& value) const {
  // Each head's rows are made dense, since every step of decoding reads them.
  return {heads_of(*this, Projection::Key, "key", key).contiguous(),
          heads_of(*this, Projection::Value, "value", value).contiguous()};
}

at::Tensor MultiHeadAttentionImpl::forward(const at::Tensor& query, const ProjectedMemory& memory,
                                           const AttentionOptions& call) const {
  nn::refuse_segments(kFusedName, call);
  const at::Tensor heads = attention(heads_of(*this, Projection::Query, "query", query),
                                     memory.keys, memory.values, for_heads(*this, query, call));
  return batched_like(query, nn::project(linear_o, gated(ops::concatenate_heads(heads))));
}

at::Tensor MultiHeadAttentionImpl::weights(const at::Tensor& query, const at::Tensor& key,
                                           const AttentionOptions& call) const {
  nn::Inputs x = checked(*this, {query, key, {}, call});
  const auto [q, k, no_values] = project(*this, x);
  return batched_like(query, attention_weights(q, k, x.call));
}

Projections::Stored MultiHeadAttentionImpl::stored(Projection projection) const {
  const auto index = static_cast<std::size_t>(projection);
  const bool is_shared = projection == Projection::Key || projection == Projection::Value;
  const std::int64_t heads = is_shared ? nn::filled(options.num_kv_heads()) : options.num_heads();
  if (const auto layer = std::array{linear_q, linear_k, linear_v, linear_o}.at(index)) {
    return {{layer->weight}, nn::if_defined(layer->bias), heads};
  }
  const auto rows_of = [&](const at::Tensor& all) {
    return all.defined() ? all.split_with_sizes(projected_widths(options))[index] : all;
  };
  return {{rows_of(linear_qkv->weight)}, nn::if_defined(rows_of(linear_qkv->bias)), heads};
}

void MultiHeadAttentionImpl::save(torch::serialize::OutputArchive& archive) const {
  Module::save(archive);
  save_gate(archive);
}

void MultiHeadAttentionImpl::load(torch::serialize::InputArchive& archive) {
  Module::load(archive);
  load_gate(archive);
}

void MultiHeadAttentionImpl::pretty_print(std::ostream& stream) const {
  stream << kFusedName << "(d_model=" << options.d_model() << ", num_heads=" << options.num_heads();
  if (options.num_kv_heads() != options.num_heads()) {
    stream << ", num_kv_heads=" << nn::filled(options.num_kv_heads());
  }
  nn::print_options(stream, options);
  stream << ')';
}

}  // namespace headwise
