// Rotary positions, a call's own positions, and the learned gain, against the formulas.
#include <numbers>

#include "headwise/headwise.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

class QueriesAndKeys : public OnDevice {};
HEADWISE_ON_EVERY_DEVICE(QueriesAndKeys);

TEST_P(QueriesAndKeys, TurnByAnyFrequenciesAndLeaveTheOtherFeatures) {
  const at::Tensor x = floats({1, 2, 3, 4, 5}).view({1, 5}).requires_grad_();
  const at::Tensor two = floats({2}).to(at::kLong);
  auto turns = RotaryOptions().frequencies({std::numbers::pi / 4, std::numbers::pi / 2});
  EXPECT_TRUE(holds(rotary(x, two, turns), {-2, 1, -3, -4, 5}));
  const at::Tensor halves = rotary(x, two, turns.pairing(RotaryPairing::SplitHalves));
  EXPECT_TRUE(holds(halves, {-3, -2, 1, -4, 5}));
  EXPECT_TRUE(holds(with_gradients(halves, x.detach(), {x})[1], {3, -2, -1, -4, 5}));
  EXPECT_TRUE(close(rotary(x, two, RotaryOptions().width(4).base(9)),
                    rotary(x, two, RotaryOptions().frequencies({1, 1.0 / 3}))));
}

TEST_P(QueriesAndKeys, RefuseRotaryOptionsThatDoNotFit) {
  const auto refused = [](const RotaryOptions& turns, const char* words) {
    return refuses([&] { MultiHeadAttention(MultiHeadAttentionOptions(12, 2).rotary(turns)); },
                   {words});
  };
  for (const std::int64_t width : {-2, 0, 3, 8}) {
    EXPECT_TRUE(refused(RotaryOptions().width(width), "rotary width"));
  }
  EXPECT_TRUE(refused(RotaryOptions().frequencies({1, 1, 1, 1}), "rotary width"));
  EXPECT_TRUE(refused(RotaryOptions().frequencies({1}).width(4), "one for each of the 2 pairs"));
  EXPECT_TRUE(refused(RotaryOptions().frequencies({1}).base(5), "take the place of the base"));
  EXPECT_TRUE(refused(RotaryOptions().frequencies({kNaN}), "finite"));
}

TEST_P(QueriesAndKeys, ACallsPositionsReplaceTheCountInEveryForm) {
  const auto sizes = MultiHeadAttentionOptions(12, 2).rotary(RotaryOptions().width(4));
  MultiHeadAttention fused(sizes);
  fused->to(device());
  const at::Tensor x = random({2, 5, 12});
  const at::Tensor kept = floats({0, 3, 4}).to(at::kLong);
  const at::Tensor hides_the_rest = flags({1, 0, 0, 1, 1}).expand({5, 5});
  const at::Tensor expected =
      fused(x, AttentionOptions().mask(hides_the_rest)).index_select(1, kept);
  for (const at::Tensor& positions : {kept, kept.expand({2, 3})}) {
    const auto call = AttentionOptions().positions(positions);
    EXPECT_TRUE(close(fused(x.index_select(1, kept), call), expected));
    EXPECT_TRUE(close(to_per_head(fused)(x.index_select(1, kept), call), expected));
  }
  const auto call = AttentionOptions().positions(kept);
  const at::Tensor three = x.slice(1, 0, 3);
  EXPECT_TRUE(refuses([&] { fused(x, call); }, {"positions must be [L] or [B,L]"}));
  EXPECT_TRUE(refuses([&] { fused(three, x, x, call); }, {"the same tokens"}));
  EXPECT_TRUE(refuses([&] { attention(three, three, three, call); }, {"has rotary positions"}));
  fused->options.rotary(std::nullopt);
  EXPECT_TRUE(refuses([&] { fused(three, call); }, {"has rotary positions"}));
}

TEST_P(QueriesAndKeys, TheGainsScaleTheNormedHeadsAndAreWeights) {
  const auto sizes = MultiHeadAttentionOptions(8, 2).d_k(6).bias(false).qk_norm(true).qk_gain(true);
  MultiHeadAttention module(sizes);
  module->to(device());
  module->q_gain.detach().normal_();
  module->k_gain.detach().normal_();
  const at::Tensor x = random({1, 5, 8});
  const auto heads = [&](Projection which, const at::Tensor& gain) {
    const at::Tensor y = at::linear(x, module->weight(which)).view({1, 5, 2, 6}).transpose(1, 2);
    return y * (y.square().mean(-1, true) + 1e-6).rsqrt() * gain;
  };
  const at::Tensor scores =
      heads(Projection::Query, module->q_gain).matmul(heads(Projection::Key, module->k_gain).mT());
  EXPECT_TRUE(close(module->weights(x), (scores / std::sqrt(6)).softmax(-1)));
  EXPECT_TRUE(close(module(x, module->project_memory(x, x)), module(x)));
  EXPECT_TRUE(close(module(x, x.clone(), x), module(x)));

  MultiHeadAttention other(sizes);
  other->to(device());
  other->load_state_dict(module->state_dict());
  EXPECT_TRUE(close(other(x), module(x)));
  other->reset_parameters();
  EXPECT_TRUE(other->k_gain.eq(1).all().item<bool>());
  EXPECT_TRUE(refuses([&] { to_per_head(module); }, {"qk_gain"}));
  EXPECT_TRUE(refuses([&] { MultiHeadAttention(MultiHeadAttentionOptions(sizes).qk_norm(false)); },
                      {"needs qk_norm"}));
}

}  // namespace
}  // namespace headwise::test
