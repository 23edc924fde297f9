#include "headwise/nn/attention_head.h"

#include "nn/linear.h"
#include "nn/module_options.h"
#include "nn/steps.h"
#include "nn/weights/state.h"

namespace headwise {
namespace {

constexpr const char* kHeadName = "headwise::AttentionHead";

/// query W_Q and key W_K, ready to be multiplied.
std::pair<at::Tensor, at::Tensor> queries_and_keys(const AttentionHeadImpl& head,
                                                   const at::Tensor& query, const at::Tensor& key,
                                                   const AttentionOptions& call) {
  const at::Tensor finite_key = nn::with_finite_padding(key, call.key_mask());
  at::Tensor q = nn::project(head.linear_q, query.is_same(key) ? finite_key : query);
  at::Tensor k = nn::project(head.linear_k, finite_key);
  nn::QueryKeySteps{head.options.qk_norm(), head.options.rotary()}.apply(q, k, call);
  return {q, k};
}

}  // namespace

AttentionHeadImpl::AttentionHeadImpl(const AttentionHeadOptions& head_options)
    : options(head_options) {
  options = nn::completed(kHeadName, options.d_v(options.d_v().value_or(options.d_k())));
  AttentionHeadImpl::reset();
}

void AttentionHeadImpl::reset() {
  const auto add = [&](const char* name, std::int64_t in, std::int64_t out) {
    return register_module(name, nn::make_linear(in, out, options.bias()));
  };
  linear_q = add("linear_q", options.d_model(), options.d_k());
  linear_k = add("linear_k", nn::filled(options.kdim()), options.d_k());
  linear_v = add("linear_v", nn::filled(options.vdim()), nn::filled(options.d_v()));
  attention = register_module("attention", ScaledDotProductAttention());
  train(is_training());  // in a clone, the new children take its mode
}

void AttentionHeadImpl::reset_parameters() {
  linear_q->reset_parameters();
  linear_k->reset_parameters();
  linear_v->reset_parameters();
}

at::Tensor AttentionHeadImpl::forward(const at::Tensor& query, const at::Tensor& key,
                                      const at::Tensor& value, const AttentionOptions& call) const {
  nn::check_input(kHeadName, "query", query, linear_q->weight);
  nn::check_input(kHeadName, "key", key, linear_k->weight);
  nn::check_input(kHeadName, "value", value, linear_v->weight);
  nn::check_together(kHeadName, query, key, value);

  const auto [q, k] = queries_and_keys(*this, query, key, call);  // [B,L,d_k], [B,S,d_k]
  const at::Tensor v = nn::project(linear_v, nn::with_finite_padding(value, call.key_mask()));
  return attention->forward(q, k, v, nn::with_dropout(call, is_training(), options.dropout()));
}

at::Tensor AttentionHeadImpl::weights(const at::Tensor& query, const at::Tensor& key,
                                      const AttentionOptions& call) const {
  nn::check_input(kHeadName, "query", query, linear_q->weight);
  nn::check_input(kHeadName, "key", key, linear_k->weight);
  nn::check_together(kHeadName, query, key, key);

  const auto [q, k] = queries_and_keys(*this, query, key, call);
  return attention->weights(q, k, call);
}

StateDict AttentionHeadImpl::state_dict() const {
  StateDict state = nn::parameters_by_name(*this);
  for (auto& entry : state) {
    entry.second = entry.second.clone();
  }
  return state;
}

void AttentionHeadImpl::load_state_dict(const StateDict& state) {
  nn::load_parameters(kHeadName, *this, state);
}

Projections::Stored AttentionHeadImpl::stored(Projection projection) const {
  if (projection == Projection::Output) {
    return {};
  }
  const auto layer = std::array{linear_q, linear_k, linear_v}.at(static_cast<int>(projection));
  return {{layer->weight}, nn::if_defined(layer->bias)};
}

void AttentionHeadImpl::pretty_print(std::ostream& stream) const {
  stream << kHeadName << "(d_model=" << options.d_model();
  nn::print_options(stream, options);
  stream << ')';
}

}  // namespace headwise
