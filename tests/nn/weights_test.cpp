// Reading, setting, converting and loading the four matrices.
#include "headwise/headwise.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

constexpr std::array kProjections{Projection::Query, Projection::Key, Projection::Value,
                                  Projection::Output};

bool same(const StateDict& a, const StateDict& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const auto& x, const auto& y) {
    return x.first == y.first && x.second.dtype() == y.second.dtype() && x.second.equal(y.second);
  });
}

template <class Module>
class Weights : public testing::Test {};
using Forms = testing::Types<MultiHeadAttention, PerHeadMultiHeadAttention>;
TYPED_TEST_SUITE(Weights, Forms);

TYPED_TEST(Weights, CanBeSetWholeAndReadByHead) {
  TypeParam module(MultiHeadAttentionOptions(6, 2).d_k(4).d_v(5));
  for (const Projection projection : kProjections) {
    const std::int64_t dim = projection == Projection::Output ? 1 : 0;
    const at::Tensor whole = at::randn_like(module->weight(projection));
    module->set_weight(projection, whole);
    EXPECT_TRUE(module->weight(projection, 1).equal(whole.chunk(2, dim)[1]));

    module->set_weight(projection, 0, whole.chunk(2, dim)[0].zero_());
    EXPECT_TRUE(
        refuses([&] { torch::nn::init::zeros_(module->weight(projection)); }, {"set_weight"}));
    EXPECT_TRUE(refuses([&] { module->weight(projection).fill_(9); }, {"set_weight"}));
    auto copy = module->weight(projection);
    copy = torch::nn::init::ones_(copy.fill_(9));
    EXPECT_TRUE(module->weight(projection).equal(whole));
  }
  module->set_bias(Projection::Key, at::zeros({8}));
  module->set_bias(Projection::Key, 1, at::ones({4}));
  EXPECT_TRUE(holds(module->bias(Projection::Key), {0, 0, 0, 0, 1, 1, 1, 1}));

  EXPECT_TRUE(refuses([&] { module->set_weight(Projection::Value, 0, at::ones({6, 5})); },
                      {"W_V of head 0", "[5, 6]", "[6, 5]"}));
  EXPECT_TRUE(refuses([&] { module->weight(Projection::Query, 2); }, {"0 to 1", "head 2"}));
  EXPECT_TRUE(refuses([&] { module->bias(Projection::Output, 0); }, {"no head"}));
}

TYPED_TEST(Weights, HaveGradientsThatCanBeReadWholeOrByHead) {
  TypeParam module(/*n_heads=*/2, /*d_k=*/4, /*d_v=*/5, /*d_model=*/6);
  module->to(at::kDouble);
  EXPECT_TRUE(refuses([&] { module->weight_grad(Projection::Key); }, {"W_K", "backward"}));
  const at::Tensor x = at::randn({3, 7, 6}, at::kDouble);
  const auto loss = [&] { return module(x).square().sum(); };
  loss().backward();

  // Each is held to a finite difference along a random direction.
  constexpr double kStep = 1e-6;
  for (const Projection projection : kProjections) {
    const at::Tensor weight = module->weight(projection, 1);
    const at::Tensor direction = at::randn_like(weight);
    const auto loss_after = [&](double step) {
      module->set_weight(projection, 1, weight + step * direction);
      return loss();
    };
    const at::Tensor slope = (loss_after(kStep) - loss_after(-kStep)) / (2 * kStep);
    loss_after(0);
    const torch::NoGradGuard no_grad;
    const at::Tensor gradient = module->weight_grad(projection, 1);
    EXPECT_TRUE(close((gradient * direction).sum(), slope, 1e-6));
    const std::int64_t dim = projection == Projection::Output ? 1 : 0;
    EXPECT_TRUE(module->weight_grad(projection).chunk(2, dim)[1].equal(gradient));
  }
  const at::Tensor through_output = 2 * module(x).sum(at::IntArrayRef{0, 1});
  EXPECT_TRUE(close(module->bias_grad(Projection::Output), through_output));
  EXPECT_TRUE(close(module->bias_grad(Projection::Value, 1),
                    through_output.matmul(module->weight(Projection::Output, 1))));
  EXPECT_FALSE(module->weight_grad(Projection::Query).requires_grad());
}

TYPED_TEST(Weights, HaveTheSizesOfTheTextbooksConstructor) {
  const TypeParam module(/*n_heads=*/2, /*d_k=*/3, /*d_v=*/5, /*d_model=*/7);
  EXPECT_EQ(module->weight(Projection::Key).sizes(), at::IntArrayRef({2 * 3, 7}));
  EXPECT_EQ(module->weight(Projection::Output).sizes(), at::IntArrayRef({7, 2 * 5}));
  const AttentionHead head(/*d_k=*/3, /*d_v=*/5, /*d_model=*/7);
  EXPECT_EQ(head->weight(Projection::Key).sizes(), at::IntArrayRef({3, 7}));
  EXPECT_EQ(head->weight(Projection::Value).sizes(), at::IntArrayRef({5, 7}));
}

TYPED_TEST(Weights, StartUniformWithinOneOverRootFanIn) {
  torch::manual_seed(0);
  const TypeParam module(256, 8);
  for (const Projection projection : kProjections) {
    const at::Tensor weight = module->weight(projection);
    EXPECT_TRUE(holds(weight.abs().max(), {1.0 / 16}, 1e-4));
    EXPECT_TRUE(holds(weight.std(), {1 / std::sqrt(3 * 256)}, 4e-4));
  }
}

TYPED_TEST(Weights, SurviveEveryLayout) {
  for (const auto& options :
       {MultiHeadAttentionOptions(8, 2), MultiHeadAttentionOptions(8, 2).kdim(3).bias(false)}) {
    const TypeParam source(options);
    for (const auto layout :
         {WeightLayout::Separate, WeightLayout::PerHead, WeightLayout::PyTorch}) {
      TypeParam target(options);
      target->load_state_dict(source->state_dict(layout));
      EXPECT_TRUE(same(target->state_dict(), source->state_dict()));
    }
  }
}

TYPED_TEST(Weights, StayAsTheyWereAfterAFailedLoad) {
  TypeParam module(8, 2);
  const StateDict before = module->state_dict();
  StateDict bad = TypeParam(8, 2)->state_dict(WeightLayout::PyTorch);
  bad.erase("in_proj_bias");
  bad["bias_k"] = at::ones({8});
  bad["out_proj.weight"] = at::ones({8, 7});
  EXPECT_TRUE(refuses([&] { module->load_state_dict(bad); },
                      {"in_proj_bias is missing", "bias_k is not expected",
                       "out_proj.weight must be [8, 8], but is [8, 7]"}));
  EXPECT_TRUE(same(module->state_dict(), before));
}

TEST(Conversion, IsExactBothWays) {
  MultiHeadAttention fused(MultiHeadAttentionOptions(10, 3).d_k(2).d_v(5));
  fused->to(at::kDouble);
  fused->reset_parameters();
  fused->eval();
  const MultiHeadAttention back = to_fused(to_per_head(fused));
  EXPECT_TRUE(same(back->state_dict(), fused->state_dict()));
  EXPECT_FALSE(back->is_training());
}

TEST(StateDict, RefusesALayoutThatCannotHoldTheModule) {
  const MultiHeadAttention grouped(MultiHeadAttentionOptions(8, 4).num_kv_heads(2));
  EXPECT_TRUE(refuses([&] { grouped->state_dict(WeightLayout::PerHead); }, {"grouped"}));
  const MultiHeadAttention narrow(MultiHeadAttentionOptions(8, 4).d_v(1));
  EXPECT_TRUE(refuses([&] { narrow->state_dict(WeightLayout::PyTorch); }, {"d_k = d_v"}));
}

TEST(StateDict, OfOneHeadUsesItsLayersNames) {
  const AttentionHead source(6, 4);
  AttentionHead target(6, 4);
  target->load_state_dict(source->state_dict());
  EXPECT_TRUE(target->linear_k->weight.equal(source->state_dict().at("linear_k.weight")));
  EXPECT_TRUE(refuses([&] { target->load_state_dict({}); }, {"linear_q.weight is missing"}));
  EXPECT_TRUE(refuses([&] { target->weight(Projection::Output); }, {"W_O"}));
}

}  // namespace
}  // namespace headwise::test
