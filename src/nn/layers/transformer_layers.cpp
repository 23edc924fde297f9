#include "headwise/nn/transformer_layers.h"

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

const torch::nn::Module& module_of(const TransformerLayerBase& layer) {
  return dynamic_cast<const torch::nn::Module&>(layer);
}

const char* name_of(const TransformerLayerBase& layer) {
  return module_of(layer).as<TransformerDecoderLayerImpl>() ? kDecoderName : kEncoderName;
}

/// A layer's parts as they are now. Throws if its options have an edit that cannot reach them.
class Sublayers {
 public:
  explicit Sublayers(const TransformerLayerBase& layer)
      : options_(layer.options), children_(module_of(layer).named_children()) {
    TransformerLayerOptions built = layer.built();
    if (const double now = options_.attention_dropout().value_or(options_.dropout());
        now != built.attention_dropout().value_or(built.dropout())) {
      edited_dropout_ = now;
    }
    built.dropout(options_.dropout())
        .attention_dropout(options_.attention_dropout())
        .activation_dropout(options_.activation_dropout())
        .norm_first(options_.norm_first());
    nn::check_unchanged(name_of(layer), options_, built, "the dropouts and norm_first");
    check_layer_options(options_);
  }

  nn::AttentionSublayer self() const { return {children_, "attention", edited_dropout_}; }
  nn::AttentionSublayer cross() const { return {children_, "cross_attention", edited_dropout_}; }
  nn::MlpSublayer mlp() const { return {children_, options_.activation()}; }

 private:
  const TransformerLayerOptions& options_;
  nn::Children children_;
  std::optional<double> edited_dropout_;
};

/// One call's way through a layer: the residual stream, which each sublayer adds to.
class Stream : public Sublayers {
 public:
  Stream(const TransformerLayerBase& layer, const ops::Residual& x,
         const AttentionOptions& self_options)
      : Sublayers(layer),
        options_(layer.options),
        training_(module_of(layer).is_training()),
        x_(x) {
    nn::check_input(name_of(layer), "x", x.x, options_.d_model(), self().linear_o()->weight);
    if (self_options.key_mask().defined() || !options_.norm_first()) {
      x_ = {
          nn::with_finite_padding(x.sum(), self_options.key_mask())};  // for the norms and the MLP
    }
  }

  /// What the sublayer that has this norm is given.
  at::Tensor input_for(const nn::Normalization& norm) {
    if (!options_.norm_first()) {
      return x_.x;
    }
    const auto [sum, normed] = norm.of_sum(x_, /*for_products=*/true);
    x_ = {sum};
    return normed;
  }

  /// x + f(Norm(x)), or Norm(x + f(x)).
  template <class Sublayer>
  void add(const nn::Normalization& norm, const Sublayer& f) {
    const at::Tensor term = f(input_for(norm));
    x_ = {x_.x, term, training_ ? options_.dropout() : 0};
    if (!options_.norm_first()) {
      x_ = {norm.of_sum(x_).normed};
    }
  }

  void add_self_attention(const AttentionOptions& call, KeyValueCache* cache = nullptr) {
    const nn::AttentionSublayer own = self();
    add(own.norm, [&](const at::Tensor& x) {
      return cache ? own.fused().forward(x, *cache, own.with_dropout(call))
                   : own.forward(x, x, call);
    });
  }

  /// The MLP is always the last.
  ops::Residual finish_with_mlp() {
    if (options_.dim_feedforward() > 0) {
      const nn::MlpSublayer last = mlp();
      const double rate =
          training_ ? options_.activation_dropout().value_or(options_.dropout()) : 0;
      // The CPU's product adds the stream as it stores its result.
      if (x_.x.is_cpu() && options_.norm_first() && (!training_ || options_.dropout() == 0)) {
        const at::Tensor input = input_for(last.norm);
        return {last.forward(input, rate, /*residual=*/x_.x)};
      }
      add(last.norm, [&](const at::Tensor& x) { return last.forward(x, rate); });
    }
    return x_;
  }

 private:
  const TransformerLayerOptions& options_;
  bool training_;
  ops::Residual x_;
};

/// The options of cross-attention for tokens that come after `earlier` others.
AttentionOptions continued(AttentionOptions call, std::int64_t earlier) {
  const bool uses_positions =
      call.causal() || call.window() || call.alibi().defined() || call.relative_bias().defined();
  TORCH_CHECK(call.query_offset() || !uses_positions, kDecoderName,
              ": with a cache, causal, window, alibi and relative_bias in cross-attention need a "
              "query_offset, since its default depends on the sequence's final length");
  constexpr std::int64_t kFar = INT64_MAX / 2;  // and so refused, with no overflow on the way
  call.query_offset(std::min(call.query_offset().value_or(0), kFar) + earlier);
  return call;
}

/// Throws what cross-attention would throw, before any token has joined the cache.
void check_cross_call(const at::Tensor& x, std::int64_t heads, const ProjectedMemory& memory,
                      const AttentionOptions& call) {
  nn::refuse_segments(kDecoderName, call);
  const bool batched = x.dim() == 3;
  const at::Tensor like_queries =
      x.new_empty({}).expand({batched ? x.size(0) : 1, heads, x.size(-2), memory.keys.size(-1)});
  choose_backend(like_queries, memory.keys, memory.values,
                 nn::with_each_tensor(call, [&](const char* name, const at::Tensor& option) {
                   return nn::for_all_heads(name, option, batched);
                 }));
}

void print_layer(std::ostream& stream, const char* name, const TransformerLayerOptions& options) {
  constexpr std::array kActivations{"relu",   "gelu",  "gelu_tanh", "squared_relu",
                                    "swiglu", "geglu", "geglu_tanh"};
  stream << name << "(activation=" << kActivations.at(static_cast<int>(options.activation()))
         << ", dropout=" << options.dropout()
         << ", norm_first=" << (options.norm_first() ? "true" : "false") << ')';
}

}  // namespace

ops::Residual nn::through(const TransformerEncoderLayerImpl& layer, const ops::Residual& x,
                          const AttentionOptions& call) {
  Stream stream(layer, x, call);
  stream.add_self_attention(call);
  return stream.finish_with_mlp();
}

ops::Residual nn::through(const TransformerDecoderLayerImpl& layer, const ops::Residual& x,
                          const at::Tensor& memory, const AttentionOptions& self_options,
                          const AttentionOptions& cross_options) {
  Stream stream(layer, x, self_options);
  const AttentionSublayer cross = stream.cross();
  stream.add_self_attention(self_options);
  stream.add(cross.norm,
             [&](const at::Tensor& y) { return cross.forward(y, memory, cross_options); });
  return stream.finish_with_mlp();
}

void DecoderCache::select(const at::Tensor& rows) {
  tokens.select(rows);
  for (at::Tensor* x : {&memory.keys, &memory.values}) {
    *x = x->defined() ? x->index_select(0, rows.to(x->device(), at::kLong)) : *x;
  }
}

TransformerLayerBase::TransformerLayerBase(TransformerLayerOptions layer_options)
    : options(std::move(layer_options)) {
  check_layer_options(options);
}

MultiHeadAttentionBase& TransformerLayerBase::self_attention() const {
  return Sublayers(*this).self().either_form();
}

at::Tensor TransformerLayerBase::self_attention_weights(const at::Tensor& x,
                                                        const AttentionOptions& call) const {
  Stream stream(*this, {x}, call);
  const at::Tensor input = stream.input_for(stream.self().norm);
  return stream.self().weights(input, input, call);
}

StateDict TransformerLayerBase::state_dict() const {
  return nn::copies_of(nn::parts_of(module_of(*this)));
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
  nn::reset_gains(module_of(*this));
}

TransformerEncoderLayerImpl::TransformerEncoderLayerImpl(
    const TransformerLayerOptions& layer_options)
    : TransformerLayerBase(layer_options) {
  TORCH_CHECK(!options.memory_dim(), kEncoderName,
              ": it has no memory, so memory_dim must be unset");
  TransformerEncoderLayerImpl::reset();
}

void TransformerEncoderLayerImpl::reset() {
  nn::register_sublayers(*this, options, /*has_cross_attention=*/false);
}

at::Tensor TransformerEncoderLayerImpl::forward(const at::Tensor& x,
                                                const AttentionOptions& call) const {
  return nn::through(*this, {x}, call).sum();
}

at::Tensor TransformerEncoderLayerImpl::forward(const at::Tensor& x, KeyValueCache& cache,
                                                const AttentionOptions& call) const {
  Stream stream(*this, {x}, call);
  stream.add_self_attention(call, &cache);
  return stream.finish_with_mlp().sum();
}

KeyValueCache TransformerEncoderLayerImpl::make_cache(
    const KeyValueCacheOptions& cache_options) const {
  return Sublayers(*this).self().fused().make_cache(cache_options);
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
  nn::register_sublayers(*this, options, /*has_cross_attention=*/true);
}

at::Tensor TransformerDecoderLayerImpl::forward(const at::Tensor& x, const at::Tensor& memory,
                                                const AttentionOptions& self_options,
                                                const AttentionOptions& cross_options) const {
  return nn::through(*this, {x}, memory, self_options, cross_options).sum();
}

at::Tensor TransformerDecoderLayerImpl::forward(const at::Tensor& x, DecoderCache& cache,
                                                const AttentionOptions& self_options,
                                                const AttentionOptions& cross_options) const {
  const AttentionOptions call = continued(cross_options, cache.tokens.length());
  Stream stream(*this, {x}, self_options);
  const nn::AttentionSublayer cross = stream.cross();
  check_cross_call(x, cross.fused().options.num_heads(), cache.memory, call);
  stream.add_self_attention(self_options, &cache.tokens);
  stream.add(cross.norm, [&](const at::Tensor& y) {
    return cross.fused().forward(y, cache.memory, cross.with_dropout(call));
  });
  return stream.finish_with_mlp().sum();
}

DecoderCache TransformerDecoderLayerImpl::make_cache(const KeyValueCacheOptions& cache_options,
                                                     const at::Tensor& memory) const {
  DecoderCache cache{Sublayers(*this).self().fused().make_cache(cache_options),
                     Sublayers(*this).cross().fused().project_memory(memory, memory)};
  TORCH_CHECK(cache.memory.keys.size(0) == cache_options.batch(), kDecoderName,
              ": the cache is for a batch of ", cache_options.batch(), ", but the memory is ",
              memory.sizes());
  return cache;
}

MultiHeadAttentionBase& TransformerDecoderLayerImpl::cross_attention() const {
  return Sublayers(*this).cross().either_form();
}

at::Tensor TransformerDecoderLayerImpl::cross_attention_weights(
    const at::Tensor& x, const at::Tensor& memory, const AttentionOptions& self_options,
    const AttentionOptions& cross_options) const {
  Stream stream(*this, {x}, self_options);
  const nn::AttentionSublayer cross = stream.cross();
  stream.add_self_attention(self_options);
  return cross.weights(stream.input_for(cross.norm), memory, cross_options);
}

void TransformerDecoderLayerImpl::pretty_print(std::ostream& stream) const {
  print_layer(stream, kDecoderName, options);
}

}  // namespace headwise
