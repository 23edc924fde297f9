#include "headwise/model/sampling.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

std::vector<TransformerOptions> architectures() {
  const TransformerOptions base{
      .vocab_size = 11, .context = 12, .layers = 2, .heads = 3, .width = 12, .init_std = 0.3};
  std::vector<TransformerOptions> all(4, base);
  all[1].positions = Positions::Sinusoidal;
  all[1].mlp = Mlp::SwiGlu;
  all[1].bias = true;
  all[2].positions = Positions::Rotary;
  all[2].kv_heads = 1;
  all[2].window = 3;
  all[2].norm = Norm::Rms;
  all[3].positions = Positions::Alibi;
  all[3].mlp = Mlp::None;
  all[3].tied = false;
  all[3].heads = 5;
  all[3].head_width = 7;
  return all;
}

std::vector<std::int64_t> generated(const Transformer& model, const SamplingOptions& sampling) {
  std::vector<std::int64_t> tokens;
  generate(model, {1, 2, 3}, 40, sampling, [&](std::int64_t token) {
    tokens.push_back(token);
    return true;
  });
  return tokens;
}

class Transformers : public OnDevice {};
HEADWISE_ON_EVERY_DEVICE(Transformers);

TEST_P(Transformers, CountTheirParametersAndClone) {
  for (const TransformerOptions& architecture : architectures()) {
    Transformer model(architecture);
    model->to(device());
    EXPECT_EQ(at::flatten_dense_tensors(model->parameters()).numel(),
              architecture.parameter_count());
    const at::Tensor tokens = at::randint(11, {2, 12}, at::kLong).to(device());
    EXPECT_TRUE(model->clone()->as<Transformer>()->forward(tokens).equal(model(tokens)));
  }
}

TEST_P(Transformers, IgnorePaddingOnEitherSide) {
  const torch::NoGradGuard no_grad;
  const at::Tensor real = (at::arange(9, device()) >= 2) & (at::arange(9, device()) < 7);
  const at::Tensor key_mask = at::stack({real, at::ones_like(real)});
  const at::Tensor tokens =
      at::randint(11, {2, 9}, at::kLong).to(device()).masked_fill(~key_mask, -1);
  const at::Tensor alone = tokens.slice(0, 0, 1).slice(1, 2, 7);
  for (TransformerOptions architecture : architectures()) {
    for (const bool causal : {false, true}) {
      architecture.causal = causal;
      Transformer model(architecture);
      model->to(device());
      EXPECT_TRUE(close(model(tokens, key_mask)[0].slice(0, 2, 7), model(alone)[0]));
      if (causal) {
        TransformerImpl::Cache cache = model->make_cache(2);
        model->next_logits(tokens.slice(1, 0, 6), cache, key_mask.slice(1, 0, 6));
        EXPECT_TRUE(close(model->next_logits(tokens.slice(1, 6, 7), cache)[0], model(alone)[0][4]));
      }
      EXPECT_TRUE(refuses([&] { model(tokens, key_mask.to(at::kLong)); }, {"key_mask", "bool"}));
    }
  }
}

TEST_P(Transformers, GiveTheHiddenStatesBehindTheirLogits) {
  Transformer model(architectures()[2]);
  model->to(device());
  const at::Tensor tokens = at::randint(11, {2, 9}, at::kLong).to(device());
  const at::Tensor embedding = model->named_parameters()["token_embedding"];
  const std::vector<at::Tensor> states = model->hidden_states(tokens);
  ASSERT_EQ(states.size(), 3);
  EXPECT_TRUE(close(states.front(), at::embedding(embedding, tokens), 0));
  EXPECT_TRUE(close(states.back().matmul(embedding.t()), model(tokens)));
}

TEST_P(Transformers, DecodeThroughTheCacheAsInOnePass) {
  const torch::NoGradGuard no_grad;
  for (const TransformerOptions& architecture : architectures()) {
    Transformer model(architecture);
    model->to(device());
    const at::Tensor tokens = at::randint(11, {2, 12}, at::kLong).to(device());
    const at::Tensor expected = model(tokens);
    TransformerImpl::Cache cache = model->make_cache(2);
    for (const at::Tensor& chunk : tokens.split_with_sizes({5, 1, 1, 4, 1}, 1)) {
      const at::Tensor logits = model->next_logits(chunk, cache);
      EXPECT_TRUE(close(logits, expected.select(1, cache.length() - 1)));
    }
    EXPECT_TRUE(refuses([&] { model->next_logits(tokens, cache); }, {"context is 12"}));
  }
}

TEST_P(Transformers, GenerateGreedilyPastTheContextInEitherForm) {
  TransformerOptions architecture = architectures()[3];
  architecture.attention = AttentionForm::PerHead;
  Transformer model(architecture);
  model->to(device());
  std::vector<std::int64_t> seen{1, 2, 3};
  for (const std::int64_t token : generated(model, {.temperature = 0})) {
    if (seen.size() > 12) {
      seen.erase(seen.begin(), seen.end() - 6);
    }
    const at::Tensor logits = model(at::tensor(seen).view({1, -1}).to(device()));
    ASSERT_EQ(token, logits[0][-1].argmax().item<std::int64_t>());
    seen.push_back(token);
  }
  EXPECT_EQ(generated(model, {.seed = 1}), generated(model, {.seed = 1}));
  EXPECT_NE(generated(model, {.seed = 1}), generated(model, {.seed = 2}));
  EXPECT_EQ(generated(model, {.top_k = 1}), generated(model, {.temperature = 0}));
}

TEST_P(Transformers, WithADecoderOrLabelsIgnorePaddingCountTheirParametersAndClone) {
  const torch::NoGradGuard no_grad;
  const at::Tensor tokens = at::randint(11, {2, 9}, at::kLong).to(device());
  const at::Tensor key_mask = (at::arange(9) < at::tensor({5, 9}).unsqueeze(1)).to(device());
  for (TransformerOptions architecture : architectures()) {
    for (const Head head : {Head::Decoder, Head::Label}) {
      architecture.head = head;
      architecture.answer_vocab_size = 7;
      architecture.causal = false;
      architecture.tied = architecture.tied || head == Head::Label;
      Transformer model(architecture);
      model->to(device());
      EXPECT_EQ(at::flatten_dense_tensors(model->parameters()).numel(),
                architecture.parameter_count());
      const at::Tensor answer =
          head == Head::Decoder ? at::randint(7, {2, 4}, at::kLong).to(device()) : at::Tensor();
      const at::Tensor logits = model(tokens, key_mask, answer);
      EXPECT_TRUE(
          model->clone()->as<Transformer>()->forward(tokens, key_mask, answer).equal(logits));
      const at::Tensor alone = tokens.slice(0, 0, 1).slice(1, 0, 5);
      EXPECT_TRUE(
          close(model->forward(alone, {}, answer.defined() ? answer.slice(0, 0, 1) : answer)[0],
                logits[0]));
      if (head == Head::Decoder) {
        TransformerImpl::Cache cache = model->cache_for_answer(tokens, key_mask);
        for (std::int64_t i = 0; i < 4; ++i) {
          EXPECT_TRUE(
              close(model->next_logits(answer.slice(1, i, i + 1), cache), logits.select(1, i)));
        }
        EXPECT_TRUE(refuses([&] { model(tokens); }, {"needs the answer"}));
      }
    }
  }
}

TEST(Transformer, GetsTheSameWeightsFromASeedInEitherForm) {
  for (const Head head : {Head::NextToken, Head::Decoder, Head::Label}) {
    const auto weights_in = [&](AttentionForm form) {
      torch::manual_seed(5);
      return Transformer(TransformerOptions{.vocab_size = 11,
                                            .answer_vocab_size = 3,
                                            .head = head,
                                            .width = 8,
                                            .attention = form})
          ->state_dict();
    };
    const StateDict per_head = weights_in(AttentionForm::PerHead);
    for (const auto& [name, tensor] : weights_in(AttentionForm::Fused)) {
      EXPECT_TRUE(tensor.equal(per_head.at(name))) << name;
    }
  }
}

TEST(Transformer, GeneratesInACacheOfTheSamplesSize) {
  TransformerOptions architecture = architectures()[0];
  architecture.positions = Positions::Alibi;
  architecture.context = INT32_MAX;
  architecture.head_width = 1 << 14;  // so the whole context's cache would outgrow the addresses
  EXPECT_FALSE(generated(Transformer(architecture), {}).empty());
}

TEST(Transformer, KeepsItsBackendInACloneAndWhileGenerating) {
  TransformerOptions architecture = architectures()[0];
  architecture.attention = AttentionForm::PerHead;
  Transformer model(architecture);
  model->set_backend(Backend::Flash);
  model->to(at::kDouble);  // which that backend alone refuses
  const at::Tensor tokens = at::zeros({1, 3}, at::kLong);
  EXPECT_TRUE(refuses([&] { model->clone()->as<Transformer>()->forward(tokens); }, {"float64"}));
  EXPECT_TRUE(refuses([&] { generated(model, {}); }, {"float64"}));
}

TEST(Sampling, ShapesTheChances) {
  const at::Tensor logits = at::tensor({0.1, 0.4, 0.2, 0.3}).log();
  const auto chances = [&](const SamplingOptions& with) {
    return sampling_probabilities(logits, with);
  };
  EXPECT_TRUE(holds(chances({}), {0.1, 0.4, 0.2, 0.3}));
  EXPECT_TRUE(holds(chances({.temperature = 0.5}), {1 / 30.0, 16 / 30.0, 4 / 30.0, 9 / 30.0}));
  EXPECT_TRUE(holds(chances({.temperature = 1e-320}), {0, 1, 0, 0}));
  EXPECT_TRUE(holds(chances({.top_k = 2}), {0, 4 / 7.0, 0, 3 / 7.0}));
  EXPECT_TRUE(holds(chances({.top_k = 99}), {0.1, 0.4, 0.2, 0.3}));
  EXPECT_TRUE(holds(chances({.top_p = 0.75}), {0, 4 / 9.0, 2 / 9.0, 3 / 9.0}));
  EXPECT_TRUE(holds(chances({.top_p = 0.01}), {0, 1, 0, 0}));
  EXPECT_TRUE(refuses([&] { chances({.top_p = 0}); }, {"top_p"}));
}

TEST_P(Transformers, GiveTheLogitsOfEveryNewTokenAndCanTakeSomeBack) {
  const torch::NoGradGuard no_grad;
  for (const TransformerOptions& architecture : architectures()) {
    Transformer model(architecture);
    model->to(device());
    const at::Tensor tokens = at::randint(11, {2, 9}, at::kLong).to(device());
    const at::Tensor real = at::arange(9, device()) >= floats({0, 2}).view({2, 1});
    const at::Tensor expected = model(tokens, real);
    TransformerImpl::Cache cache = model->make_cache(2);
    EXPECT_TRUE(close(model(tokens.slice(1, 0, 5), cache, real.slice(1, 0, 5)).slice(1, 2),
                      expected.slice(1, 2, 5)));
    model(tokens.slice(1, 0, 1), cache);
    cache.truncate(5);
    const at::Tensor rows = floats({1, 1, 0}).to(at::kLong);
    cache.select(rows);
    EXPECT_TRUE(close(model(tokens.index_select(0, rows).slice(1, 5), cache),
                      expected.index_select(0, rows).slice(1, 5)));
  }
}

TEST_P(Transformers, ScoreATreeOfDraftsInOneCall) {
  const torch::NoGradGuard no_grad;
  const auto row = [](const std::vector<double>& values) {
    return floats(values).to(at::kLong).unsqueeze(0);
  };
  for (const Positions positions :
       {Positions::Learned, Positions::Sinusoidal, Positions::Rotary, Positions::Alibi}) {
    TransformerOptions architecture = architectures()[0];
    architecture.positions = positions;
    Transformer model(architecture);
    model->to(device());
    TransformerImpl::Cache cache = model->make_cache(1);
    model(row({1, 2}), cache);
    const auto tree = [&] {
      return model(row({3, 4, 5, 6}), cache, at::Tensor(), row({2, 2, 3, 3}),
                   tree_ranges({-1, -1, 0, 1}, 2, device()));
    };
    if (positions == Positions::Alibi) {
      EXPECT_TRUE(refuses(tree, {"ALiBi", "no positions"}));
      continue;
    }
    const at::Tensor logits = tree();
    EXPECT_TRUE(close(logits.slice(1, 0, 4, 2), model(row({1, 2, 3, 5})).slice(1, 2)));
    EXPECT_TRUE(close(logits.slice(1, 1, 4, 2), model(row({1, 2, 4, 6})).slice(1, 2)));
  }
}

TEST_P(Transformers, OneBeamIsGreedyAlsoPastTheContext) {
  for (const TransformerOptions& architecture : architectures()) {
    Transformer model(architecture);
    model->to(device());
    EXPECT_EQ(beam_search(model, {{1, 2, 3}}, {.beams = 1, .tokens = 40})[0],
              generated(model, {.temperature = 0}));
  }
}

TEST_P(Transformers, EnoughBeamsFindTheLikeliestOfAllTextsAndAnswers) {
  const torch::NoGradGuard no_grad;
  for (const Head head : {Head::NextToken, Head::Decoder}) {
    TransformerOptions architecture = architectures()[2];
    architecture.head = head;
    architecture.vocab_size = 4;
    architecture.answer_vocab_size = head == Head::Decoder ? 4 : 0;
    architecture.embedding_std = 0.3;
    Transformer model(architecture);
    model->to(device());
    const std::vector<std::vector<std::int64_t>> prompts{{1}, {3, 2, 0, 1}};
    const auto found = beam_search(model, prompts, {.beams = 16, .tokens = 3});
    const at::Tensor all = at::cartesian_prod(std::vector(3, at::arange(4, device())));  // [64,3]
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      const at::Tensor prompt = at::tensor(prompts[i]).to(device()).expand({64, -1});
      const at::Tensor logits = head == Head::Decoder
                                    ? model(prompt, at::Tensor(), at::constant_pad_nd(all, {1, 0}))
                                    : model(at::cat({prompt, all}, 1));
      const at::Tensor scores =
          logits.slice(1, -4, -1).log_softmax(-1).gather(2, all.unsqueeze(2)).sum({1, 2});
      EXPECT_TRUE(at::tensor(found[i]).equal(all[scores.argmax().item<std::int64_t>()].cpu()));
    }
  }
}

}  // namespace
}  // namespace headwise::test
