// An encoder and a decoder learn to reverse padded sequences, and then decode with a cache.
#include <headwise/headwise.h>
#include <torch/nn/modules/embedding.h>
#include <torch/optim/adam.h>

#include <iostream>

namespace {

constexpr std::int64_t kSymbols = 10;
constexpr std::int64_t kStart = kSymbols;
constexpr std::int64_t kLength = 6;
constexpr std::int64_t kWidth = 32;

struct Translator : torch::nn::Module {
  Translator() {
    const auto options = headwise::TransformerLayerOptions(kWidth, /*num_heads=*/4)
                             .dim_feedforward(64)
                             .dropout(0)
                             .norm_first(true);
    encoder = register_module("encoder", headwise::TransformerEncoderLayer(options));
    decoder = register_module("decoder", headwise::TransformerDecoderLayer(options));
  }

  /// [B,L] -> [B,L,E]
  torch::Tensor embed(const torch::Tensor& tokens, std::int64_t first_position = 0) {
    return embedding(tokens) + positions.narrow(0, first_position, tokens.size(1));
  }

  torch::nn::Embedding embedding =
      register_module("embedding", torch::nn::Embedding(kSymbols + 1, kWidth));
  torch::Tensor positions = register_parameter("positions", torch::randn({kLength, kWidth}));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, kSymbols));
  headwise::TransformerEncoderLayer encoder{nullptr};
  headwise::TransformerDecoderLayer decoder{nullptr};
};

/// Sequences of 3 to 6 symbols, padded on the left; and their answers, padded on the right.
struct Batch {
  torch::Tensor source = torch::randint(kSymbols, {64, kLength}, torch::kLong);
  torch::Tensor real = torch::arange(kLength) >= torch::randint(4, {64, 1}, torch::kLong);
  torch::Tensor answer = source.flip(1);
  torch::Tensor is_scored = real.flip(1);
  torch::Tensor start = torch::full({64, 1}, kStart);
};

torch::Tensor loss_of(Translator& model, const Batch& batch) {
  const torch::Tensor source = model.embed(batch.source);
  const torch::Tensor target =
      model.embed(torch::cat({batch.start, batch.answer.slice(1, 0, -1)}, 1));

  const auto padded = headwise::AttentionOptions().key_mask(batch.real);
  const auto causal = headwise::AttentionOptions().causal(true);
  const torch::Tensor memory = model.encoder(source, padded);                  // [B,S,E]
  const torch::Tensor output = model.decoder(target, memory, causal, padded);  // [B,L,E]

  return torch::cross_entropy_loss(model.head(output).index({batch.is_scored}),
                                   batch.answer.index({batch.is_scored}));
}

torch::Tensor decode(Translator& model, const Batch& batch) {
  const torch::NoGradGuard no_grad;
  const auto padded = headwise::AttentionOptions().key_mask(batch.real);
  const auto causal = headwise::AttentionOptions().causal(true);
  const torch::Tensor memory = model.encoder(model.embed(batch.source), padded);
  std::vector<torch::Tensor> tokens{batch.start};

  headwise::DecoderCache cache = model.decoder->make_cache({memory.size(0), kLength}, memory);
  while (cache.tokens.length() < kLength) {
    const torch::Tensor last = model.embed(tokens.back(), cache.tokens.length());
    tokens.push_back(model.head(model.decoder(last, cache, causal, padded)).argmax(-1));
  }

  return torch::cat(tokens, 1).slice(1, 1);
}

}  // namespace

int main() {
  torch::manual_seed(0);
  Translator model;
  torch::optim::Adam optimizer(model.parameters(), /*lr=*/0.003);
  for (int step = 0; step < 300; ++step) {
    optimizer.zero_grad();
    loss_of(model, Batch()).backward();
    optimizer.step();
  }
  const Batch batch;
  const torch::Tensor right = (decode(model, batch) == batch.answer).index({batch.is_scored});
  const auto accuracy = right.to(torch::kFloat).mean().item<double>();
  std::cout << "accuracy " << accuracy << '\n';
  return accuracy > 0.95 ? 0 : 1;
}
