// An argument, or an edit of a module, either takes effect or throws.
#include <torch/nn/modules/normalization.h>
#include <torch/serialize.h>

#include "headwise/headwise.h"
#include "headwise/model/transformer.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

template <class Module>
bool repeats(Module module, const AttentionOptions& call = {}) {
  const at::Tensor x = at::randn({2, 6, 8});
  return module(x, call).equal(module(x, call));
}

TEST(Edits, OfDropoutActOnOneCallOrOnAll) {
  const auto check = [](auto module) {
    EXPECT_FALSE(repeats(module));
    EXPECT_TRUE(repeats(module, AttentionOptions().dropout(0)));
    module->options.dropout(0);
    EXPECT_TRUE(repeats(module));
    module->options.dropout(0.5);
    EXPECT_FALSE(repeats(module));
    module->options.bias(false);
    EXPECT_TRUE(refuses([&] { repeats(module); }, {"options were edited"}));
  };
  check(AttentionHead(AttentionHeadOptions(8, 4).dropout(0.5)));
  check(MultiHeadAttention(MultiHeadAttentionOptions(8, 2).dropout(0.5)));
  check(PerHeadMultiHeadAttention(MultiHeadAttentionOptions(8, 2).dropout(0.5)));
}

TEST(Edits, OfALayersOptionsActAsInItsCloneOrThrow) {
  for (const AttentionForm form : {AttentionForm::Fused, AttentionForm::PerHead}) {
    const auto options = TransformerLayerOptions(8, 2).dim_feedforward(4).attention(form);
    TransformerEncoderLayer layer(TransformerLayerOptions(options).dropout(0.5));
    layer->options.dropout(0).norm_first(true);
    TransformerEncoderLayer built(TransformerLayerOptions(options).dropout(0).norm_first(true));
    built->load_state_dict(layer->state_dict());
    const at::Tensor x = at::randn({2, 6, 8});
    EXPECT_TRUE(close(layer(x), built(x)));
    EXPECT_TRUE(close(layer->clone()->as<TransformerEncoderLayer>()->forward(x), built(x)));
    layer->options.layer_norm_eps(1);
    EXPECT_TRUE(refuses([&] { layer(x); }, {"options were edited"}));
  }
  Transformer model(TransformerOptions{.vocab_size = 5, .layers = 1, .width = 8});
  model->options.window = 2;
  EXPECT_EQ(model->attention_weights(at::zeros({1, 4}, at::kLong))[0][0][0][3][0].item<float>(), 0);
  model->options.dropout = 0.5;
  EXPECT_TRUE(refuses([&] { model(at::zeros({1, 4}, at::kLong)); }, {"options were edited"}));
}

TEST(Edits, ThatReplaceALayersChildActOrThrow) {
  const auto options = TransformerLayerOptions(8, 2).dim_feedforward(4).dropout(0);
  TransformerDecoderLayer layer(options);
  layer->replace_module("mlp_out", torch::nn::Linear(4, 8));
  layer->replace_module("cross_attention", PerHeadMultiHeadAttention(8, 2));
  TransformerDecoderLayer built(options);
  built->load_state_dict(layer->state_dict());
  const at::Tensor x = at::randn({2, 6, 8});
  EXPECT_TRUE(close(layer(x, x), built(x, x)));
  layer->replace_module("mlp_out", torch::nn::Linear(5, 8));
  EXPECT_TRUE(refuses([&] { layer(x, x); }, {"does not fit its mlp_out"}));
  built->replace_module("mlp_norm", torch::nn::LayerNorm(std::vector<std::int64_t>{8}));
  EXPECT_TRUE(refuses([&] { built(x, x); }, {"mlp_norm", "LayerNorm"}));
}

TEST(Segments, AreRefusedInCrossAttention) {
  const at::Tensor x = at::randn({1, 4, 8});
  const at::Tensor memory = at::randn({1, 4, 8});
  const auto call = AttentionOptions().segments(at::tensor({0, 0, 1, 1}).unsqueeze(0));
  MultiHeadAttention fused(8, 2);
  TransformerDecoderLayer layer(8, 2);
  const torch::NoGradGuard no_grad;
  DecoderCache cache = layer->make_cache({1, 4}, memory);
  for (const auto& attend : std::vector<std::function<void()>>{
           [&] { fused(x, memory, memory, call); }, [&] { fused->weights(x, memory, call); },
           [&] { fused(x, fused->project_memory(memory, memory), call); },
           [&] { to_per_head(fused)(x, memory, memory, call); },
           [&] { layer(x, memory, AttentionOptions(), call); },
           [&] { layer(x, cache, AttentionOptions(), call); }}) {
    EXPECT_TRUE(refuses(attend, {"segments", "cross-attention"}));
  }
  EXPECT_EQ(cache.tokens.length(), 0);
  EXPECT_TRUE(close(fused(x.clone(), x.clone(), x, call), fused(x, call)));
}

TEST(HeadGates, AreKeptByEveryWayOfSaving) {
  const ScratchFolder folder;
  const at::Tensor x = at::randn({2, 6, 8});
  const auto options = TransformerLayerOptions(8, 2).dim_feedforward(4).dropout(0);
  TransformerEncoderLayer gated(options);
  gated->self_attention().set_head_gate(at::arange(2) != 1);
  save_module(*gated, folder / "own");
  torch::save(gated, (folder / "archive").string());
  for (const auto& load : std::vector<std::function<void(TransformerEncoderLayer&)>>{
           [&](auto& layer) { layer->load_state_dict(gated->state_dict()); },
           [&](auto& layer) { load_module(*layer, folder / "own"); },
           [&](auto& layer) { load_module(*layer, folder / "archive"); },
           [&](auto& layer) { torch::load(layer, (folder / "archive").string()); }}) {
    TransformerEncoderLayer layer(options);
    load(layer);
    EXPECT_TRUE(close(layer(x), gated(x)));
  }
  PerHeadMultiHeadAttention other(8, 2);
  StateDict state = gated->self_attention().state_dict();
  const at::Tensor bias = state.extract("W_o.bias").mapped();
  EXPECT_TRUE(refuses([&] { other->load_state_dict(state); }, {"W_o.bias"}));
  EXPECT_FALSE(other->head_gate().defined());
  state["W_o.bias"] = bias;
  other->load_state_dict(state);
  EXPECT_TRUE(holds(other->head_gate(), {1, 0}));
}

TEST(Conversion, KeepsWhatIsFrozen) {
  const MultiHeadAttention fused(8, 2);
  fused->linear_qkv->weight.requires_grad_(false);
  const PerHeadMultiHeadAttention per_head = to_per_head(fused);
  for (const auto& parameter : per_head->named_parameters()) {
    const bool is_frozen = parameter.key().starts_with("heads") && parameter->dim() == 2;
    EXPECT_EQ(parameter->requires_grad(), !is_frozen) << parameter.key();
  }
  EXPECT_FALSE(to_fused(per_head)->linear_qkv->weight.requires_grad());
  EXPECT_TRUE(to_fused(per_head)->linear_qkv->bias.requires_grad());
  per_head->head(1)->linear_v->weight.requires_grad_(true);
  EXPECT_TRUE(refuses([&] { to_fused(per_head); }, {"only some", "frozen"}));
}

TEST(NextLogits, FollowTheLastRealTokenWhereverThePaddingIs) {
  const torch::NoGradGuard no_grad;
  for (const Positions positions : {Positions::Learned, Positions::Rotary, Positions::Alibi}) {
    Transformer model(TransformerOptions{
        .vocab_size = 9, .layers = 2, .width = 16, .positions = positions, .init_std = 0.5});
    const at::Tensor tokens = at::randint(9, {2, 6}, at::kLong);
    const at::Tensor real = at::arange(5) < at::tensor({5, 2}).unsqueeze(1);
    TransformerImpl::Cache cache = model->make_cache(2);
    const at::Tensor first = model->next_logits(tokens.slice(1, 0, 5), cache, real);
    const at::Tensor second = model->next_logits(tokens.slice(1, 5), cache);
    const at::Tensor alone =
        model(at::cat({tokens[1].slice(0, 0, 2), tokens[1].slice(0, 5)}).unsqueeze(0))[0];
    EXPECT_TRUE(close(first[1], alone[1], 1e-4));
    EXPECT_TRUE(close(second[1], alone[2], 1e-4));
    if (positions == Positions::Alibi) {
      EXPECT_TRUE(refuses([&] { model->next_logits(tokens.slice(1, 0, 5), cache, real); },
                          {"padding between"}));
    }
  }
}

}  // namespace
}  // namespace headwise::test
