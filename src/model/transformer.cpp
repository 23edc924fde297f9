#include "headwise/model/transformer.h"

#include <ATen/ATen.h>

#include "headwise/nn/module_weights.h"
#include "model/stack.h"
#include "nn/layers/sublayers.h"
#include "nn/linear.h"
#include "nn/module_options.h"
#include "nn/weights/parts.h"
#include "ops/dropout_pattern.h"
#include "ops/layers/cast_weights.h"
#include "ops/seeds.h"

namespace headwise {
namespace {

constexpr const char* kTransformerName = "headwise::Transformer";

using DecoderLayer = TransformerDecoderLayerImpl;

/// `built` with those options of `now` that are read at each use.
TransformerOptions with_edits_that_act(const TransformerOptions& now, TransformerOptions built) {
  const auto live = [](auto& x) {
    return std::tie(x.causal, x.window, x.scaled, x.context, x.init_std, x.embedding_std,
                    x.zero_init);
  };
  live(built) = live(now);
  return built;
}

/// Those of every linear layer, and `head`, if they are to be cast.
ops::Tensors weights_to_cast(const torch::nn::Module& model, const at::Tensor& head) {
  if (!ops::CastWeights::takes(head)) {
    return {};
  }
  ops::Tensors weights{head};
  for (const auto& module : model.modules(/*include_self=*/false)) {
    if (const auto* linear = module->as<torch::nn::Linear>()) {
      weights.insert(weights.end(), {linear->weight, linear->bias});
    }
  }
  return weights;
}

ops::Residual with_dropout(const TransformerImpl& model, const at::Tensor& embedded) {
  return {.x = embedded, .dropout = model.is_training() ? model.options.dropout : 0};
}

/// For a window or ALiBi. A row that has ended may go on with padding alone.
void check_distances_hold(const KeyValueCache& cache, const AttentionOptions& given) {
  TORCH_CHECK(
      !given.positions().defined() && !given.key_ranges().defined(), kTransformerName,
      ": a window and ALiBi go by distances in the cache, so they take no positions or key_ranges");
  if (const at::Tensor& real = given.key_mask(); real.defined()) {
    const at::Tensor has_begun = (cache.real_lengths().unsqueeze(1) + real.cumsum(1)) > 0;
    TORCH_CHECK(!(has_begun & ~real & real.any(1, /*keepdim=*/true)).any().item<bool>(),
                kTransformerName,
                ": with a window or ALiBi, a row cannot have padding between its tokens");
  }
}

/// The stream as it is; or added up, after it has joined any `states`.
ops::Residual noted_in(std::vector<at::Tensor>* states, const ops::Residual& x) {
  return states != nullptr ? ops::Residual{states->emplace_back(x.sum())} : x;
}

}  // namespace

TransformerImpl::TransformerImpl(const TransformerOptions& model_options) : options(model_options) {
  options.check();
  {  // a new `Linear` fills itself, with as many random numbers as the form happens to take
    const auto same_numbers = ops::restoring_generators(at::kCPU);
    TransformerImpl::reset();
  }
  reset_parameters();
}

TransformerImpl::TransformerImpl(const TransformerOptions& model_options, const StateDict& state)
    : options(model_options) {
  options.check();
  TORCH_CHECK(options.layers <= std::ssize(state), kTransformerName, ": ", state.size(),
              " tensors cannot be the weights of ", options.layers, " layers");
  TransformerImpl::reset();
  load_state_dict(state);
}

void TransformerImpl::reset() {
  stack_ = std::make_shared<model::Stack>(options, /*is_decoder=*/false);
  if (options.head == Head::NextToken) {  // the weights of a lone stack have no prefix
    for (const auto& parameter : stack_->named_parameters(/*recurse=*/false)) {
      register_parameter(parameter.key(), *parameter);
    }
    register_module("blocks", stack_->blocks);
    register_module("final_norm", stack_->final_norm);
    return;
  }
  register_module("encoder", stack_);
  if (options.head == Head::Decoder) {
    decoder_ =
        register_module("decoder", std::make_shared<model::Stack>(options, /*is_decoder=*/true));
  } else {
    classifier_ = register_module("classifier",
                                  nn::make_linear(options.width, options.answer_vocab_size, true));
  }
}

void TransformerImpl::reset_parameters() {
  model::draw_weights(*stack_, options);
  if (decoder_) {
    model::draw_weights(*decoder_, options);
  } else if (classifier_) {
    classifier_->reset_parameters();
  }
}

at::Tensor TransformerImpl::forward(const at::Tensor& tokens, const at::Tensor& key_mask,
                                    const at::Tensor& answer) const {
  TORCH_CHECK(!answer.defined() || decoder_, kTransformerName, ": only a decoder takes an answer");
  const ops::CastWeights once(weights_to_cast(*this, (decoder_ ? decoder_ : stack_)->head));
  const ops::SeedPool seeds;
  const at::Tensor states = encode(tokens, key_mask);  // [B,L,E]
  if (decoder_) {
    return ops::linear(decode(answer, states, key_mask), decoder_->head);
  }
  if (classifier_) {
    const at::Tensor real = (key_mask.defined() ? key_mask : at::ones_like(tokens)).unsqueeze(-1);
    return nn::project(classifier_, (states * real).sum(1, true) / real.sum(1, true));
  }
  return ops::linear(states, stack_->head);
}

at::Tensor TransformerImpl::encode(const at::Tensor& tokens, const at::Tensor& key_mask,
                                   States* inputs) const {
  ops::Residual x = with_dropout(*this, embed(*stack_, tokens, key_mask));  // [B,L,E]
  const AttentionOptions call = self_call(*stack_, key_mask);
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    x = nn::through(stack_->block(layer), noted_in(inputs, x), call);
  }
  const bool is_for_the_head = inputs == nullptr && options.head == Head::NextToken;
  return stack_->final_norm->of_sum(x, is_for_the_head).normed;
}

at::Tensor TransformerImpl::decode(const at::Tensor& answer, const at::Tensor& memory,
                                   const at::Tensor& key_mask, States* inputs) const {
  TORCH_CHECK(answer.defined(), kTransformerName, ": a decoder needs the answer so far");
  ops::Residual x = with_dropout(*this, embed(*decoder_, answer, {}));  // [B,T,E]
  const AttentionOptions call = self_call(*decoder_);
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    x = nn::through(decoder_->block<DecoderLayer>(layer), noted_in(inputs, x), memory, call,
                    cross_call(key_mask));
  }
  return decoder_->final_norm->of_sum(x, /*for_products=*/true).normed;
}

std::vector<at::Tensor> TransformerImpl::hidden_states(const at::Tensor& tokens,
                                                       const at::Tensor& key_mask) const {
  States states;
  const at::Tensor last = encode(tokens, key_mask, &states);
  states.push_back(last);
  return states;
}

at::Tensor TransformerImpl::forward(const at::Tensor& tokens, Cache& cache,
                                    const at::Tensor& key_mask, const at::Tensor& positions,
                                    const at::Tensor& key_ranges) const {
  const model::Stack& stack = decoder_ ? *decoder_ : *stack_;
  const at::Tensor states = continue_with(
      tokens, cache,
      AttentionOptions().key_mask(key_mask).positions(positions).key_ranges(key_ranges));
  return ops::linear(stack.final_norm->forward(states), stack.head);
}

at::Tensor TransformerImpl::next_logits(const at::Tensor& tokens, Cache& cache,
                                        const at::Tensor& key_mask) {
  const model::Stack& stack = decoder_ ? *decoder_ : *stack_;
  std::array row{tokens, key_mask};
  if (key_mask.defined() && key_mask.dim() == 2 && key_mask.sizes() == tokens.sizes()) {
    const at::Tensor order = key_mask.to(at::kLong).argsort(/*stable=*/true, 1, false);
    row = {tokens.gather(1, order), key_mask.gather(1, order)};
  }
  const at::Tensor states = continue_with(row[0], cache, AttentionOptions().key_mask(row[1]));
  return ops::linear(stack.final_norm->forward(states.select(1, -1)), stack.head);
}

at::Tensor TransformerImpl::continue_with(const at::Tensor& tokens, Cache& cache,
                                          AttentionOptions given) const {
  TORCH_CHECK(decoder_ || (options.causal && !classifier_), kTransformerName,
              ": this model is bidirectional or gives labels, so it cannot continue a text");
  TORCH_CHECK(std::ssize(cache.layers) == options.layers, kTransformerName,
              ": the cache must have ", options.layers, " layers, but has ", cache.layers.size());
  const model::Stack& stack = decoder_ ? *decoder_ : *stack_;
  const KeyValueCache& first = cache.layers.front().tokens;
  const at::Tensor& real = given.key_mask();
  at::Tensor x = with_dropout(*this, embed(stack, tokens, real, &first, given.positions())).sum();
  TORCH_CHECK(x.size(1) > 0, kTransformerName, ": there must be at least one new token");
  if (options.window > 0 || options.positions == Positions::Alibi) {
    check_distances_hold(first, given);
  }
  const AttentionOptions call =
      self_call(stack, real)
          .key_ranges(given.key_ranges())
          .positions(options.positions == Positions::Rotary ? given.positions() : at::Tensor());
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    DecoderCache& kept = cache.layers[layer];
    x = decoder_
            ? stack.block<DecoderLayer>(layer).forward(x, kept, call, cross_call(cache.memory_mask))
            : stack.block(layer).forward(x, kept.tokens, call);
  }
  return x;
}

void TransformerImpl::Cache::select(const at::Tensor& rows) {
  std::ranges::for_each(layers, [&](DecoderCache& layer) { layer.select(rows); });
  if (memory_mask.defined()) {
    memory_mask = memory_mask.index_select(0, rows.to(memory_mask.device(), at::kLong));
  }
}

void TransformerImpl::Cache::truncate(std::int64_t length) {
  std::ranges::for_each(layers, [&](DecoderCache& layer) { layer.tokens.truncate(length); });
}

void TransformerImpl::Cache::truncate(const at::Tensor& lengths) {
  std::ranges::for_each(layers, [&](DecoderCache& layer) { layer.tokens.truncate(lengths); });
}

TransformerImpl::Cache TransformerImpl::make_cache(std::int64_t batch,
                                                   std::optional<std::int64_t> capacity) const {
  TORCH_CHECK(!decoder_, kTransformerName, ": a decoder's cache comes from cache_for_answer");
  KeyValueCacheOptions cache_options(batch, capacity.value_or(options.context));
  if (options.window > 0) {
    cache_options.window(options.window);
  }
  Cache cache;
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    cache.layers.push_back({stack_->block(layer).make_cache(cache_options)});
  }
  return cache;
}

TransformerImpl::Cache TransformerImpl::cache_for_answer(const at::Tensor& tokens,
                                                         const at::Tensor& key_mask) const {
  TORCH_CHECK(decoder_, kTransformerName, ": this model has no decoder; see make_cache");
  const at::Tensor memory = encode(tokens, key_mask);
  Cache cache{.memory_mask = key_mask};
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {  // it grows as needed
    cache.layers.push_back(
        decoder_->block<DecoderLayer>(layer).make_cache({memory.size(0), memory.size(1)}, memory));
  }
  return cache;
}

std::vector<at::Tensor> TransformerImpl::attention_weights(const at::Tensor& tokens,
                                                           const at::Tensor& key_mask,
                                                           const at::Tensor& answer) {
  const std::int64_t layers = options.layers;
  States inputs;
  const at::Tensor memory = encode(tokens, key_mask, &inputs);
  if (decoder_) {
    decode(answer, memory, key_mask, &inputs);
  }
  std::vector<at::Tensor> weights(options.attention_modules());
  for (std::int64_t i = 0; i < layers; ++i) {
    weights[i] = stack_->block(i).self_attention_weights(inputs[i], self_call(*stack_, key_mask));
    if (decoder_) {
      const auto& block = decoder_->block<DecoderLayer>(i);
      const AttentionOptions call = self_call(*decoder_);
      weights[layers + i] = block.self_attention_weights(inputs[layers + i], call);
      weights[2 * layers + i] =
          block.cross_attention_weights(inputs[layers + i], memory, call, cross_call(key_mask));
    }
  }
  return weights;
}

MultiHeadAttentionBase& TransformerImpl::attention(std::int64_t index) const {
  TORCH_CHECK(index >= 0 && index < options.attention_modules(), kTransformerName,
              ": the attention modules are 0 to ", options.attention_modules() - 1, ", but ", index,
              " was asked for");
  if (index < options.layers) {
    return stack_->block(index).self_attention();
  }
  const auto& block = decoder_->block<DecoderLayer>(index % options.layers);
  return index < 2 * options.layers ? block.self_attention() : block.cross_attention();
}

at::Tensor TransformerImpl::embed(const model::Stack& stack, const at::Tensor& tokens,
                                  const at::Tensor& key_mask, const KeyValueCache* cache,
                                  const at::Tensor& positions) const {
  nn::check_unchanged(kTransformerName, options, with_edits_that_act(options, built_),
                      "causal, window, scaled, context and how weights are drawn");
  return stack.embed(tokens, key_mask, cache, options.context, positions);
}

AttentionOptions TransformerImpl::self_call(const model::Stack& stack,
                                            const at::Tensor& key_mask) const {
  return model::self_attention_call(options, stack.head.device())
      .causal(options.causal || &stack == decoder_.get())
      .key_mask(key_mask)
      .backend(backend_);
}

AttentionOptions TransformerImpl::cross_call(const at::Tensor& key_mask) const {
  return AttentionOptions()
      .scale(options.scaled ? std::nullopt : std::optional(1.0))
      .key_mask(key_mask)
      .backend(backend_);
}

StateDict TransformerImpl::state_dict() const { return nn::copies_of(nn::parts_of(*this)); }

void TransformerImpl::load_state_dict(const StateDict& state) { load_module(*this, state); }

std::vector<at::Tensor> TransformerImpl::hidden_matrices() const {
  std::vector<at::Tensor> matrices;
  for (const auto& parameter : named_parameters()) {
    if (parameter->dim() == 2 && parameter.key().find("blocks.") != std::string::npos) {
      matrices.push_back(*parameter);
    }
  }
  return matrices;
}

void TransformerImpl::pretty_print(std::ostream& stream) const {
  stream << kTransformerName << "(vocab_size=" << options.vocab_size
         << ", context=" << options.context << ')';
}

}  // namespace headwise
