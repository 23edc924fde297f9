#include "headwise/nn/attention_head.h"

#include "nn/inputs.h"
#include "nn/linear.h"
#include "nn/module_options.h"
#include "nn/query_key.h"
#include "nn/weights/parts.h"

namespace headwise {
namespace {

constexpr const char* kHeadName = "headwise::AttentionHead";

nn::Inputs checked(const AttentionHeadImpl& head, nn::Inputs given) {
  given.call = nn::with_dropout(given.call, head.is_training(), head.options.dropout());
  return nn::checked_inputs(kHeadName, given, {head.linear_q, head.linear_k, head.linear_v});
}

/// query W_Q, key W_K and value W_V.
std::array<at::Tensor, 3> project(const AttentionHeadImpl& head, nn::Inputs& x) {
  const auto [q, k] =
      nn::normed_and_rotated(nn::project(head.linear_q, x.query), nn::project(head.linear_k, x.key),
                             head.options.qk_norm(), head.options.rotary(), x.call);
  return {q, k, nn::project(head.linear_v, x.value)};
}

}  // namespace

AttentionHeadImpl::AttentionHeadImpl(const AttentionHeadOptions& head_options)
    : options(nn::completed(kHeadName, AttentionHeadOptions(head_options)
                                           .d_v(head_options.d_v().value_or(head_options.d_k())))) {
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
  check_options();
  nn::Inputs x = checked(*this, {query, key, value, call});  // [B,L,E], [B,S,E], [B,S,E]
  const auto [q, k, v] = project(*this, x);                  // [B,L,d_k], [B,S,d_k], [B,S,d_v]
  return attention->forward(q, k, v, x.call);                // [B,L,d_v]
}

at::Tensor AttentionHeadImpl::weights(const at::Tensor& query, const at::Tensor& key,
                                      const AttentionOptions& call) const {
  check_options();
  nn::Inputs x = checked(*this, {query, key, {}, call});
  const auto [q, k, no_values] = project(*this, x);
  return attention->weights(q, k, x.call);
}

void AttentionHeadImpl::check_options() const {
  nn::check_unchanged(kHeadName, options, nn::with_steps_of(options, built_),
                      "dropout, rotary and qk_norm");
}

StateDict AttentionHeadImpl::state_dict() const { return nn::copies_of(nn::parts_of(*this)); }

void AttentionHeadImpl::load_state_dict(const StateDict& state) {
  nn::load_parts(kHeadName, nn::parts_of(*this), state);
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
