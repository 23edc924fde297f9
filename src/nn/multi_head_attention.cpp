#include "headwise/nn/multi_head_attention.h"

#include "nn/linear.h"
#include "nn/module_options.h"
#include "nn/steps.h"
#include "ops/attention/layout.h"

namespace headwise {
namespace {

constexpr const char* kFusedName = "headwise::MultiHeadAttention";

ops::HeadSizes sizes_of(const MultiHeadAttentionOptions& options) {
  return {options.num_heads(), nn::filled(options.num_kv_heads()), nn::filled(options.d_k()),
          nn::filled(options.d_v())};
}

/// The output widths of W_Q, W_K and W_V.
std::array<std::int64_t, 3> projected_widths(const MultiHeadAttentionOptions& options) {
  const ops::HeadSizes n = sizes_of(options);
  return {n.heads * n.key_width, n.kv_heads * n.key_width, n.kv_heads * n.value_width};
}

/// `call` as `attention` takes it beside 4-D inputs.
AttentionOptions for_all_heads(AttentionOptions call, const at::Tensor& query) {
  for (at::Tensor* scores : {&call.mask(), &call.bias()}) {
    if (scores->defined() && scores->dim() == 3) {
      *scores = scores->unsqueeze(1);  // [B,L,S] -> [B,1,L,S]
    }
  }
  for (at::Tensor* tokens : {&call.key_mask(), &call.segments()}) {
    if (query.dim() == 2 && tokens->defined() && tokens->dim() == 1) {
      *tokens = tokens->unsqueeze(0);
    }
  }
  return call;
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
  linear_o = add("linear_o", options.num_heads() * nn::filled(options.d_v()), options.d_model());
}

void MultiHeadAttentionImpl::reset_parameters() {
  for (torch::nn::Linear layer : {linear_qkv, linear_q, linear_k, linear_v, linear_o}) {
    if (layer) {
      layer->reset_parameters();
    }
  }
}

at::Tensor MultiHeadAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value,
                                           const AttentionOptions& call) const {
  TORCH_CHECK(value.defined(), kFusedName, ": value must be a defined tensor");
  auto [q, k, v] = project(query, key, value, call.key_mask());  // [B,H,L,d_k], [B,G,S,d_k or d_v]
  const AttentionOptions all =
      nn::with_dropout(for_all_heads(call, query), is_training(), options.dropout());
  nn::QueryKeySteps{options.qk_norm(), options.rotary()}.apply(q, k, all);
  return mix_heads(attention(q, k, v, all), query);  // [B,H,L,d_v] -> [B,L,E]
}

at::Tensor MultiHeadAttentionImpl::forward(const at::Tensor& x, KeyValueCache& cache,
                                           const AttentionOptions& call) const {
  auto [q, k, v] = project(x, x, x, call.key_mask());
  TORCH_CHECK(q.size(0) == cache.options().batch(), kFusedName, ": the cache holds a batch of ",
              cache.options().batch(), ", but x is ", x.sizes());
  const AttentionOptions all =
      nn::with_dropout(for_all_heads(call, x), is_training(), options.dropout());
  nn::QueryKeySteps{options.qk_norm(), options.rotary()}.apply(q, k, all, &cache);
  return mix_heads(cache.attend(q, k, v, all), x);
}

KeyValueCache MultiHeadAttentionImpl::make_cache(const KeyValueCacheOptions& cache_options) const {
  const ops::HeadSizes n = sizes_of(options);
  return {cache_options, n.kv_heads, n.key_width, n.value_width, linear_o->weight.options()};
}

at::Tensor MultiHeadAttentionImpl::weights(const at::Tensor& query, const at::Tensor& key,
                                           const AttentionOptions& call) const {
  auto [q, k, no_values] = project(query, key, {}, call.key_mask());
  const AttentionOptions all = for_all_heads(call, query);
  nn::QueryKeySteps{options.qk_norm(), options.rotary()}.apply(q, k, all);
  const at::Tensor result = attention_weights(q, k, all);
  return query.dim() == 2 ? result.squeeze(0) : result;
}

/// q, k and v, split into heads. Without a `value` there is no v.
ops::Qkv MultiHeadAttentionImpl::project(const at::Tensor& query, const at::Tensor& key,
                                         const at::Tensor& value,
                                         const at::Tensor& key_mask) const {
  nn::check_input(kFusedName, "query", query, (linear_qkv ? linear_qkv : linear_q)->weight);
  nn::check_input(kFusedName, "key", key, (linear_qkv ? linear_qkv : linear_k)->weight);
  if (value.defined()) {
    nn::check_input(kFusedName, "value", value, (linear_qkv ? linear_qkv : linear_v)->weight);
  }
  nn::check_together(kFusedName, query, key, value.defined() ? value : key);

  const auto batched = [](const at::Tensor& x) { return x.dim() == 2 ? x.unsqueeze(0) : x; };
  const at::Tensor finite_key = nn::with_finite_padding(key, key_mask);
  if (linear_qkv && query.is_same(key) && key.is_same(value)) {
    return ops::split_projection(nn::project(linear_qkv, batched(finite_key)), sizes_of(options));
  }
  const auto apart = [&](Projection projection, const at::Tensor& x) {
    const Stored part = stored(projection);
    const at::Tensor bias = part.biases.empty() ? at::Tensor() : part.biases[0];
    return ops::split_heads(ops::linear(batched(x), part.weights[0], bias), part.heads);
  };
  return {apart(Projection::Query, query.is_same(key) ? finite_key : query),
          apart(Projection::Key, finite_key),
          value.defined() ? apart(Projection::Value, nn::with_finite_padding(value, key_mask))
                          : at::Tensor()};
}

/// Concat(head_1, ..., head_H) W_O, with as many dimensions as `query`.
at::Tensor MultiHeadAttentionImpl::mix_heads(const at::Tensor& heads,
                                             const at::Tensor& query) const {
  const at::Tensor out = nn::project(linear_o, gated(ops::merge_heads(heads)));
  return query.dim() == 2 ? out.squeeze(0) : out;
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

void MultiHeadAttentionImpl::pretty_print(std::ostream& stream) const {
  stream << kFusedName << "(d_model=" << options.d_model() << ", num_heads=" << options.num_heads();
  if (options.num_kv_heads() != options.num_heads()) {
    stream << ", num_kv_heads=" << nn::filled(options.num_kv_heads());
  }
  nn::print_options(stream, options);
  stream << ')';
}

}  // namespace headwise
