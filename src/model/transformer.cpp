#include "headwise/model/transformer.h"

#include <ATen/ATen.h>

#include <bit>

#include "model/block.h"
#include "nn/weights/parts.h"
#include "ops/layers/linear.h"

namespace headwise {
namespace {

constexpr const char* kTransformerName = "headwise::Transformer";

const model::Block& block_at(const torch::nn::ModuleList& blocks, std::int64_t layer) {
  return blocks->at<model::Block>(layer);
}

/// [L,E]: feature 2i is sin(p / 10000^(2i/E)), and feature 2i + 1 its cosine.
at::Tensor sinusoids(std::int64_t first, std::int64_t length, const at::Tensor& like) {
  const std::int64_t width = like.size(-1);
  const at::TensorOptions exact = like.options().dtype(at::kDouble);
  const at::Tensor angles = at::outer(at::arange(first, first + length, exact),
                                      at::pow(10000, at::arange(0, width, 2, exact) / -width));
  return at::stack({angles.sin(), angles.cos()}, -1).flatten(1).slice(1, 0, width).to(like.dtype());
}

/// 2^(-8/H), 2^(-16/H), ...; where H is not a power of two, the extra heads fall in between.
at::Tensor alibi_slopes(std::int64_t heads, at::Device device) {
  const auto whole = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(heads)));
  const at::TensorOptions floats = at::device(device).dtype(at::kFloat);
  const at::Tensor steps =
      at::cat({at::arange(whole, floats) + 1, at::arange(heads - whole, floats) + 0.5});
  return at::pow(2, steps * -8 / whole);  // a GPU would have to compile at::exp2 as it runs
}

}  // namespace

TransformerImpl::TransformerImpl(const TransformerOptions& model_options) : options(model_options) {
  options.check();
  TransformerImpl::reset();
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
  const auto add_table = [&](const char* name, std::int64_t rows) {
    return register_parameter(name, at::empty({rows, options.width}));
  };
  token_embedding_ = add_table("token_embedding", options.vocab_size);
  if (options.positions == Positions::Learned) {
    position_embedding_ = add_table("position_embedding", options.context);
  }
  if (!options.tied) {
    head_ = add_table("head", options.vocab_size);
  }
  blocks_ = register_module("blocks", torch::nn::ModuleList());
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    blocks_->push_back(std::make_shared<model::Block>(options));
  }
  final_norm_ = register_module("final_norm", std::make_shared<model::Normalization>(options));
}

void TransformerImpl::reset_parameters() {
  // Each layer adds two terms to the residual stream; their sum should not grow with depth.
  const double residual_std = options.init_std / std::sqrt(2 * options.layers);
  std::vector<std::pair<at::Tensor, double>> deviations{
      // of those that do not use `init_std`
      {token_embedding_, options.embedding_std},
      {position_embedding_, options.embedding_std},
      {head_, options.zero_init ? 0 : options.init_std}};
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    for (const at::Tensor& weight : block_at(blocks_, layer).residual_projections()) {
      deviations.emplace_back(weight, options.zero_init ? 0 : residual_std);
    }
  }
  // Matrices are drawn on the CPU in the order of their names, which both forms share.
  for (const auto& [name, parts] : nn::parts_of(*this)) {
    const auto found = std::ranges::find_if(
        deviations, [&whole = parts[0]](const auto& entry) { return entry.first.is_same(whole); });
    const double deviation = found == deviations.end() ? options.init_std : found->second;
    if (const at::DimVector sizes = nn::stacked_sizes(parts); sizes.size() == 2) {
      nn::load_parts(kTransformerName, {{name, parts}}, {{name, at::randn(sizes) * deviation}});
    }
  }
  for (const auto& module : modules(/*include_self=*/false)) {
    if (auto* norm = module->as<model::Normalization>()) {
      norm->reset_parameters();
    } else if (auto* linear = module->as<torch::nn::Linear>(); linear && linear->bias.defined()) {
      linear->bias.detach().zero_();
    }
  }
}

at::Tensor TransformerImpl::forward(const at::Tensor& tokens) {
  at::Tensor x = embed(tokens, 0);  // [B,L,E]
  const AttentionOptions call = attention_call(x);
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    x = block_at(blocks_, layer).forward(x, call, nullptr);
  }
  return logits(x);
}

at::Tensor TransformerImpl::next_logits(const at::Tensor& tokens, Cache& cache) {
  TORCH_CHECK(options.causal, kTransformerName,
              ": this model is bidirectional, so it cannot continue a text");
  TORCH_CHECK(std::ssize(cache) == options.layers, kTransformerName, ": the cache must have ",
              options.layers, " layers, but has ", cache.size());
  at::Tensor x = embed(tokens, cache.front().length());
  TORCH_CHECK(x.size(1) > 0, kTransformerName, ": there must be at least one new token");
  const AttentionOptions call = attention_call(x);
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    x = block_at(blocks_, layer).forward(x, call, &cache[layer]);
  }
  return logits(x.select(1, -1));
}

TransformerImpl::Cache TransformerImpl::make_cache(std::int64_t batch) const {
  KeyValueCacheOptions cache_options(batch, options.context);
  if (options.window > 0) {
    cache_options.window(options.window);
  }
  Cache cache;
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    cache.push_back(block_at(blocks_, layer).fused()->make_cache(cache_options));
  }
  return cache;
}

std::vector<at::Tensor> TransformerImpl::attention_weights(const at::Tensor& tokens) {
  at::Tensor x = embed(tokens, 0);
  const AttentionOptions call = attention_call(x);
  std::vector<at::Tensor> weights;
  for (std::int64_t layer = 0; layer < options.layers; ++layer) {
    weights.push_back(block_at(blocks_, layer).attention_weights(x, call));
    x = block_at(blocks_, layer).forward(x, call, nullptr);
  }
  return weights;
}

MultiHeadAttentionBase& TransformerImpl::attention(std::int64_t layer) const {
  TORCH_CHECK(layer >= 0 && layer < options.layers, kTransformerName, ": the layers are 0 to ",
              options.layers - 1, ", but layer ", layer, " was asked for");
  return block_at(blocks_, layer).attention();
}

at::Tensor TransformerImpl::embed(const at::Tensor& tokens, std::int64_t first_position) const {
  TORCH_CHECK(tokens.dim() == 2 && tokens.scalar_type() == at::kLong, kTransformerName,
              ": tokens must be int64 [batch, length], but got ", tokens.scalar_type(), " ",
              tokens.sizes());
  const std::int64_t length = tokens.size(1);
  TORCH_CHECK(first_position + length <= options.context, kTransformerName, ": the context is ",
              options.context, " tokens, but got ", first_position + length);
  at::Tensor x = at::embedding(token_embedding_, tokens);
  if (options.positions == Positions::Learned) {
    x = x + position_embedding_.narrow(0, first_position, length);
  } else if (options.positions == Positions::Sinusoidal) {
    // Scaled as in the original transformer, or the positions would drown the tokens.
    x = x * std::sqrt(options.width) + sinusoids(first_position, length, x);
  }
  return at::dropout(x, options.dropout, is_training());
}

at::Tensor TransformerImpl::logits(const at::Tensor& x) const {
  return ops::linear(final_norm_->as<model::Normalization>()->forward(x),
                     options.tied ? token_embedding_ : head_);
}

AttentionOptions TransformerImpl::attention_call(const at::Tensor& x) const {
  AttentionOptions call;
  call.causal(options.causal).backend(backend_);
  if (options.window > 0) {
    call.window(options.window);
  }
  if (!options.scaled) {
    call.scale(1);
  }
  if (options.positions == Positions::Alibi) {
    call.alibi(alibi_slopes(options.heads, x.device()));
  }
  return call;
}

StateDict TransformerImpl::state_dict() const { return nn::copies_of(nn::parts_of(*this)); }

void TransformerImpl::load_state_dict(const StateDict& state) {
  nn::load_parts(kTransformerName, nn::parts_of(*this), state);
}

std::vector<at::Tensor> TransformerImpl::hidden_matrices() const {
  std::vector<at::Tensor> matrices = blocks_->parameters();
  std::erase_if(matrices, [](const at::Tensor& parameter) { return parameter.dim() != 2; });
  return matrices;
}

void TransformerImpl::pretty_print(std::ostream& stream) const {
  stream << kTransformerName << "(vocab_size=" << options.vocab_size
         << ", context=" << options.context << ')';
}

}  // namespace headwise
