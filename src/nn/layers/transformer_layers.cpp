#include "headwise/nn/transformer_layers.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/dropout.h>

#include "headwise/nn/module_weights.h"
#include "nn/inputs.h"
#include "nn/layers/sublayers.h"
#include "nn/module_options.h"
#include "nn/weights/parts.h"

namespace headwise {
namespace {

constexpr const char* kLayerOptionsName = "headwise::TransformerLayerOptions";
constexpr const char* kEncoderName = "headwise::TransformerEncoderLayer";
constexpr const char* kDecoderName = "headwise::TransformerDecoderLayer";

/// The attention modules check the rest.
void check_layer_options(const TransformerLayerOptions& options) {
  nn::check_positive(kLayerOptionsName, "d_model", options.d_model());
  TORCH_CHECK(options.dim_feedforward() >= 0, kLayerOptionsName,
              ": dim_feedforward must be 0 or more, but is ", options.dim_feedforward());
  TORCH_CHECK(options.layer_norm_eps() > 0 && std::isfinite(options.layer_norm_eps()),
              kLayerOptionsName, ": layer_norm_eps must be positive and finite, but is ",
              options.layer_norm_eps());
  for (const auto& [name, rate] :
       {std::pair{"dropout", options.dropout()},
        {"attention_dropout", options.attention_dropout().value_or(0)},
        {"activation_dropout", options.activation_dropout().value_or(0)}}) {
    TORCH_CHECK(rate >= 0 && rate < 1, kLayerOptionsName, ": ", name, " must be in [0, 1), but is ",
                rate);
  }
}

std::shared_ptr<const detail::Sublayers> add_sublayers(torch::nn::Module& layer,
                                                       const TransformerLayerOptions& options,
                                                       bool has_cross_attention) {
  detail::Sublayers sublayers{{layer, options, /*cross=*/false}};
  if (has_cross_attention) {
    sublayers.cross.emplace(layer, options, /*cross=*/true);
  }
  if (options.dim_feedforward() > 0) {
    sublayers.mlp.emplace(layer, options);
  }
  return std::make_shared<detail::Sublayers>(std::move(sublayers));
}

/// One call's way through a layer: the residual stream, which each sublayer adds to.
class Stream {
 public:
  Stream(const TransformerLayerBase& layer, const detail::Sublayers& sublayers, const at::Tensor& x,
         const AttentionOptions& self_options)
      : options_(layer.options),
        sublayers_(sublayers),
        training_(dynamic_cast<const torch::nn::Module&>(layer).is_training()) {
    nn::check_input(sublayers.cross ? kDecoderName : kEncoderName, "x", x, options_.d_model(),
                    sublayers.self.linear_o()->weight);
    x_ = nn::with_finite_padding(x, self_options.key_mask());  // for the norms and the MLP
  }

  /// What the sublayer that has this norm is given.
  at::Tensor input_for(const nn::Normalization& norm) {
    if (!options_.norm_first()) {
      return x_;
    }
    const auto [sum, normed] = norm.of_sum(x_, std::exchange(to_add_, {}));
    x_ = sum;
    return normed;
  }

  /// x + f(Norm(x)), or Norm(x + f(x)).
  template <class Sublayer>
  void add(const nn::Normalization& norm, const Sublayer& f) {
    const at::Tensor term = at::dropout(f(input_for(norm)), options_.dropout(), training_);
    if (options_.norm_first()) {
      to_add_ = term;
    } else {
      x_ = norm.of_sum(x_, term).normed;
    }
  }

  void add_self_attention(const AttentionOptions& call, KeyValueCache* cache = nullptr) {
    const nn::AttentionSublayer& self = sublayers_.self;
    add(*self.norm, [&](const at::Tensor& x) {
      return cache ? self.fused()->forward(x, *cache, call) : self.forward(x, x, call);
    });
  }

  /// The MLP is always the last.
  at::Tensor finish_with_mlp() {
    if (const auto& mlp = sublayers_.mlp) {
      const double rate =
          training_ ? options_.activation_dropout().value_or(options_.dropout()) : 0;
      if (options_.norm_first() && (!training_ || options_.dropout() == 0)) {
        const at::Tensor input = input_for(*mlp->norm);
        return mlp->forward(input, rate, /*residual=*/x_);
      }
      add(*mlp->norm, [&](const at::Tensor& x) { return mlp->forward(x, rate); });
    }
    return to_add_.defined() ? x_ + to_add_ : x_;
  }

 private:
  const TransformerLayerOptions& options_;
  const detail::Sublayers& sublayers_;
  bool training_;
  at::Tensor x_;
  at::Tensor to_add_;  // the last sublayer's term, which the next norm adds in its own pass
};

const nn::AttentionSublayer& cross_of(const detail::Sublayers& sublayers) {
  TORCH_INTERNAL_ASSERT(sublayers.cross.has_value());
  return *sublayers.cross;
}

/// The options of cross-attention for tokens that come after `earlier` others.
AttentionOptions continued(AttentionOptions call, std::int64_t earlier) {
  TORCH_CHECK(call.query_offset() || !(call.causal() || call.window() || call.alibi().defined()),
              kDecoderName,
              ": with a cache, causal, window and alibi in cross-attention need a query_offset, "
              "since its default depends on the sequence's final length");
  constexpr std::int64_t kFar = INT64_MAX / 2;  // and so refused, with no overflow on the way
  call.query_offset(std::min(call.query_offset().value_or(0), kFar) + earlier);
  return call;
}

/// Throws what cross-attention would throw, before any token has joined the cache.
void check_cross_call(const at::Tensor& x, std::int64_t heads, const ProjectedMemory& memory,
                      const AttentionOptions& call) {
  const bool batched = x.dim() == 3;
  const at::Tensor like_queries =
      x.new_empty({}).expand({batched ? x.size(0) : 1, heads, x.size(-2), memory.keys.size(-1)});
  choose_backend(like_queries, memory.keys, memory.values,
                 nn::with_each_tensor(call, [&](const char* name, const at::Tensor& option) {
                   return nn::for_all_heads(name, option, batched);
                 }));
}

void print_layer(std::ostream& stream, const char* name, const TransformerLayerOptions& options) {
  constexpr std::array kActivations{"relu", "gelu", "gelu_tanh", "squared_relu", "swiglu"};
  stream << name << "(activation=" << kActivations.at(static_cast<int>(options.activation()))
         << ", dropout=" << options.dropout()
         << ", norm_first=" << (options.norm_first() ? "true" : "false") << ')';
}

}  // namespace

TransformerLayerBase::TransformerLayerBase(const TransformerLayerOptions& layer_options)
    : options(layer_options) {
  check_layer_options(options);
}

MultiHeadAttentionBase& TransformerLayerBase::self_attention() const {
  return sublayers->self.either_form();
}

at::Tensor TransformerLayerBase::self_attention_weights(const at::Tensor& x,
                                                        const AttentionOptions& call) const {
  const at::Tensor input = Stream(*this, *sublayers, x, call).input_for(*sublayers->self.norm);
  return sublayers->self.weights(input, input, call);
}

StateDict TransformerLayerBase::state_dict() const {
  return nn::copies_of(nn::parts_of(dynamic_cast<const torch::nn::Module&>(*this)));
}

void TransformerLayerBase::load_state_dict(const StateDict& state) {
  load_module(dynamic_cast<torch::nn::Module&>(*this), state);
}

void TransformerLayerBase::reset_parameters() {
  for (const auto& part : dynamic_cast<torch::nn::Module&>(*this).modules(/*include_self=*/false)) {
    if (auto* norm = part->as<nn::Normalization>()) {
      norm->reset_parameters();
    } else if (auto* linear = part->as<torch::nn::Linear>()) {
      linear->reset_parameters();
    }
  }
}

TransformerEncoderLayerImpl::TransformerEncoderLayerImpl(
    const TransformerLayerOptions& layer_options)
    : TransformerLayerBase(layer_options) {
  TORCH_CHECK(!options.memory_dim(), kEncoderName,
              ": it has no memory, so memory_dim must be unset");
  TransformerEncoderLayerImpl::reset();
}

void TransformerEncoderLayerImpl::reset() {
  sublayers = add_sublayers(*this, options, /*has_cross_attention=*/false);
}

at::Tensor TransformerEncoderLayerImpl::forward(const at::Tensor& x,
                                                const AttentionOptions& call) const {
  Stream stream(*this, *sublayers, x, call);
  stream.add_self_attention(call);
  return stream.finish_with_mlp();
}

at::Tensor TransformerEncoderLayerImpl::forward(const at::Tensor& x, KeyValueCache& cache,
                                                const AttentionOptions& call) const {
  Stream stream(*this, *sublayers, x, call);
  stream.add_self_attention(call, &cache);
  return stream.finish_with_mlp();
}

KeyValueCache TransformerEncoderLayerImpl::make_cache(
    const KeyValueCacheOptions& cache_options) const {
  return sublayers->self.fused()->make_cache(cache_options);
}

void TransformerEncoderLayerImpl::pretty_print(std::ostream& stream) const {
  print_layer(stream, kEncoderName, options);
}

TransformerDecoderLayerImpl::TransformerDecoderLayerImpl(
    const TransformerLayerOptions& layer_options)
    : TransformerLayerBase(layer_options) {
  TransformerDecoderLayerImpl::reset();
}

void TransformerDecoderLayerImpl::reset() {
  sublayers = add_sublayers(*this, options, /*has_cross_attention=*/true);
}

at::Tensor TransformerDecoderLayerImpl::forward(const at::Tensor& x, const at::Tensor& memory,
                                                const AttentionOptions& self_options,
                                                const AttentionOptions& cross_options) const {
  const nn::AttentionSublayer& cross = cross_of(*sublayers);
  Stream stream(*this, *sublayers, x, self_options);
  stream.add_self_attention(self_options);
  stream.add(*cross.norm,
             [&](const at::Tensor& y) { return cross.forward(y, memory, cross_options); });
  return stream.finish_with_mlp();
}

at::Tensor TransformerDecoderLayerImpl::forward(const at::Tensor& x, DecoderCache& cache,
                                                const AttentionOptions& self_options,
                                                const AttentionOptions& cross_options) const {
  const nn::AttentionSublayer& cross = cross_of(*sublayers);
  const AttentionOptions call = continued(cross_options, cache.tokens.length());
  Stream stream(*this, *sublayers, x, self_options);
  check_cross_call(x, options.num_heads(), cache.memory, call);
  stream.add_self_attention(self_options, &cache.tokens);
  stream.add(*cross.norm,
             [&](const at::Tensor& y) { return cross.fused()->forward(y, cache.memory, call); });
  return stream.finish_with_mlp();
}

DecoderCache TransformerDecoderLayerImpl::make_cache(const KeyValueCacheOptions& cache_options,
                                                     const at::Tensor& memory) const {
  DecoderCache cache{sublayers->self.fused()->make_cache(cache_options),
                     cross_of(*sublayers).fused()->project_memory(memory, memory)};
  TORCH_CHECK(cache.memory.keys.size(0) == cache_options.batch(), kDecoderName,
              ": the cache is for a batch of ", cache_options.batch(), ", but the memory is ",
              memory.sizes());
  return cache;
}

MultiHeadAttentionBase& TransformerDecoderLayerImpl::cross_attention() const {
  return cross_of(*sublayers).either_form();
}

at::Tensor TransformerDecoderLayerImpl::cross_attention_weights(
    const at::Tensor& x, const at::Tensor& memory, const AttentionOptions& self_options,
    const AttentionOptions& cross_options) const {
  const nn::AttentionSublayer& cross = cross_of(*sublayers);
  Stream stream(*this, *sublayers, x, self_options);
  stream.add_self_attention(self_options);
  return cross.weights(stream.input_for(*cross.norm), memory, cross_options);
}

void TransformerDecoderLayerImpl::pretty_print(std::ostream& stream) const {
  print_layer(stream, kDecoderName, options);
}

}  // namespace headwise
