// The encoder and decoder layers, against LibTorch's and against themselves.
#include <torch/nn/modules/transformerlayer.h>
#include <torch/serialize.h>

#include "headwise/headwise.h"
#include "ops/layers/dropout.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

class TransformerLayers : public OnDevice {
 protected:
  static TransformerLayerOptions small() {
    return TransformerLayerOptions(16, 4).dim_feedforward(24).dropout(0);
  }
  static TransformerLayerOptions unusual() {
    return small()
        .norm(Norm::Rms)
        .norm_first(true)
        .activation(Activation::SwiGlu)
        .d_k(6)
        .d_v(3)
        .qk_norm(true)
        .qkv_bias(false)
        .rotary(RotaryOptions());
  }
  template <class Layer>
  static Layer on_device(Layer layer) {
    layer->to(device());
    return layer;
  }
  static at::Tensor first_tokens(std::int64_t length, const std::vector<double>& counts) {
    return at::arange(length, device()) < floats(counts).unsqueeze(1);
  }
};
HEADWISE_ON_EVERY_DEVICE(TransformerLayers);

/// Every weight gets a value of its own, so that a norm in the wrong place shows.
template <class Layer>
Layer scrambled(Layer layer) {
  for (const at::Tensor& parameter : layer->parameters()) {
    parameter.detach().normal_(0, 0.3);
  }
  return layer;
}

TEST(TransformerLayer, LoadsAndMatchesLibTorchsFromItsArchive) {
  torch::manual_seed(0);
  const ScratchFolder folder;
  const at::Tensor x = at::randn({2, 5, 16}).requires_grad_();
  const at::Tensor memory = at::randn({2, 7, 16}).requires_grad_();
  const at::Tensor grad_out = at::randn({2, 5, 16});
  const at::Tensor mask = at::full({5, 5}, -kInfinity).triu(1);
  const auto causal = AttentionOptions().causal(true);
  auto encoder = scrambled(torch::nn::TransformerEncoderLayer(
      torch::nn::TransformerEncoderLayerOptions(16, 4).dim_feedforward(24).activation(
          torch::kGELU)));
  auto decoder = scrambled(torch::nn::TransformerDecoderLayer(16, 4));
  encoder->eval();
  decoder->eval();
  torch::save(encoder, folder / "encoder.pt");
  torch::save(decoder, folder / "decoder.pt");
  const auto expected = with_gradients(
      decoder(encoder(x.transpose(0, 1), mask), memory.transpose(0, 1), mask).transpose(0, 1),
      grad_out, {x, memory});

  for (const AttentionForm form : {AttentionForm::Fused, AttentionForm::PerHead}) {
    const auto defaults = TransformerLayerOptions(16, 4).attention(form);
    TransformerEncoderLayer our_encoder(
        TransformerLayerOptions(defaults).dim_feedforward(24).activation(torch::kGELU));
    TransformerDecoderLayer our_decoder(defaults);
    load_module(*our_encoder, folder / "encoder.pt");
    load_module(*our_decoder, folder / "decoder.pt");
    our_encoder->eval();
    our_decoder->eval();
    const auto actual =
        with_gradients(our_decoder(our_encoder(x, causal), memory, causal), grad_out, {x, memory});
    for (std::size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(close(actual[i], expected[i])) << i;
    }
  }
}

TEST_P(TransformerLayers, GiveEachSequenceWhatItGetsAlone) {
  for (const AttentionForm form : {AttentionForm::Fused, AttentionForm::PerHead}) {
    const auto layer = on_device(TransformerDecoderLayer(unusual().memory_dim(10).attention(form)));
    const at::Tensor real = first_tokens(5, {5, 3});
    const at::Tensor real_memory = first_tokens(7, {7, 2});
    const at::Tensor x = random({2, 5, 16}).masked_fill(~real.unsqueeze(-1), kNaN);
    const at::Tensor memory = random({2, 7, 10}).masked_fill(~real_memory.unsqueeze(-1), kNaN);
    const at::Tensor out =
        layer->forward(x, memory, options().key_mask(real), options().key_mask(real_memory));
    const at::Tensor second = out[1].slice(0, 0, 3);
    EXPECT_TRUE(close(second, layer->forward(x[1].slice(0, 0, 3), memory[1].slice(0, 0, 2))));
    second.sum().backward();
    for (const auto& parameter : layer->named_parameters()) {
      EXPECT_TRUE(parameter->grad().isfinite().all().item<bool>()) << parameter.key();
    }
  }
}

TEST_P(TransformerLayers, DecodeAsTheyComputeAtOnce) {
  const torch::NoGradGuard no_grad;
  const at::Tensor x = random({2, 6, 16});
  const at::Tensor memory = random({2, 7, 16});
  const auto causal = options().causal(true);
  const auto padded = options().key_mask(first_tokens(7, {7, 4}));
  for (const TransformerLayerOptions& with : {small(), unusual().num_kv_heads(2)}) {
    const auto layer = on_device(TransformerDecoderLayer(with));
    for (const AttentionOptions& cross : {padded, options().window(3).query_offset(1)}) {
      DecoderCache cache = layer->make_cache({2, 6}, memory);
      std::vector<at::Tensor> outputs;
      const auto products = calls_of("aten::linear", [&] {
        for (const at::Tensor& tokens : x.split_with_sizes({3, 1, 2}, 1)) {
          outputs.push_back(layer->forward(tokens, cache, causal, cross));
        }
      });
      EXPECT_TRUE(close(at::cat(outputs, 1), layer->forward(x, memory, causal, cross)));
      EXPECT_EQ(std::ranges::count(products, memory.sizes().vec()), 0);
    }
  }
}

TEST_P(TransformerLayers, KeepTheCacheAsItWasAfterAnError) {
  const torch::NoGradGuard no_grad;
  const auto layer = on_device(TransformerDecoderLayer(small()));
  const at::Tensor x = random({2, 1, 16});
  DecoderCache cache = layer->make_cache({2, 6}, random({2, 7, 16}));
  const auto step = [&](const AttentionOptions& cross) {
    return [&, cross] { layer->forward(x, cache, {}, cross); };
  };
  EXPECT_TRUE(refuses(step(options().key_mask(first_tokens(5, {1, 2}))), {"key_mask", "[2, 7]"}));
  EXPECT_TRUE(refuses(step(options().causal(true)), {"query_offset"}));
  EXPECT_EQ(cache.tokens.length(), 0);
}

TEST_P(TransformerLayers, GiveTheWeightsThatTheyAttendWith) {
  const auto layer = on_device(TransformerDecoderLayer(small().norm_first(true)));
  const at::Tensor x = random({2, 5, 16});
  const at::Tensor memory = random({2, 7, 16});
  // As the only visible keys and a bias, the weights must give the same output again.
  const auto as_bias = [](const at::Tensor& weights) {
    return options().scale(0).bias(weights.detach().log());
  };
  const auto causal = options().causal(true);
  EXPECT_TRUE(close(layer->forward(x, memory, as_bias(layer->self_attention_weights(x, causal)),
                                   as_bias(layer->cross_attention_weights(x, memory, causal))),
                    layer->forward(x, memory, causal)));
}

TEST_P(TransformerLayers, CloneAndDropOutOnlyInTraining) {
  const at::Tensor x = random({2, 5, 16});
  for (const auto& with :
       {small().dropout(0.5), small().attention_dropout(0.5), small().activation_dropout(0.5)}) {
    auto layer = on_device(TransformerEncoderLayer(with));
    EXPECT_FALSE(close(layer(x), layer(x)));
    layer->eval();
    TransformerEncoderLayer copy(
        std::dynamic_pointer_cast<TransformerEncoderLayerImpl>(layer->clone()));
    const at::Tensor before = layer(x);
    layer->reset_parameters();
    EXPECT_TRUE(close(copy(x), before));
    EXPECT_FALSE(close(layer(x), before));
  }
}

TEST(TransformerLayer, NamesWhatDoesNotFit) {
  const auto build = [](const TransformerLayerOptions& with) {
    return [=] { TransformerEncoderLayer{with}; };
  };
  using Options = TransformerLayerOptions;
  EXPECT_TRUE(refuses(build(Options(16, 3)), {"must divide"}));
  EXPECT_TRUE(refuses(build(Options(16, 4).dropout(1)), {"dropout"}));
  EXPECT_TRUE(refuses(build(Options(16, 4).dim_feedforward(-1)), {"dim_feedforward"}));
  EXPECT_TRUE(refuses(build(Options(16, 4).memory_dim(8)), {"no memory"}));
  TransformerEncoderLayer layer(Options(16, 4).norm_first(true).attention(AttentionForm::PerHead));
  EXPECT_TRUE(refuses([&] { layer(at::ones({2, 5, 8})); }, {"EncoderLayer", "16", "[2, 5, 8]"}));
  EXPECT_TRUE(refuses([&] { layer->make_cache({1, 4}); }, {"fused"}));
  const MultiHeadAttention rotated(MultiHeadAttentionOptions(8, 2).rotary(RotaryOptions()));
  const at::Tensor memory = at::ones({3, 8});
  EXPECT_TRUE(refuses([&] { rotated->project_memory(memory, memory); }, {"rotary"}));
}

TEST(ActivationDropout, DropsItsShareIndependentlyAndAlikeInBothPasses) {
  torch::manual_seed(0);
  const at::Tensor x = at::ones({257, 4096}).requires_grad_();
  const at::Tensor out = ops::dropout(x, 0.25);
  const at::Tensor kept = (out != 0).to(at::kDouble);
  EXPECT_TRUE(close(out, kept / 0.75));
  EXPECT_NEAR(kept.mean().item<double>(), 0.75, 0.002);  // 4.7 standard deviations
  for (const int dim : {0, 1}) {
    EXPECT_NEAR((kept * kept.roll(1, dim)).mean().item<double>(), 0.75 * 0.75, 0.003);
  }
  EXPECT_TRUE(close(with_gradients(out, at::ones({}).expand_as(x), {x})[1], out, 0));
  EXPECT_FALSE(close(ops::dropout(x, 0.25), out));
}

}  // namespace
}  // namespace headwise::test
