// The choice of backend, the errors for bad arguments, and rotary positions.
#include <cmath>

#include "headwise/ops/layers/rotary.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

TEST(BackendChoice, SaysWhichAndWhy) {
  const at::Tensor x = at::randn({3, 4});
  EXPECT_EQ(choose_backend(x, x, x).backend, Backend::Flash);

  const at::Tensor exact = x.to(at::kDouble);
  const BackendChoice choice = choose_backend(exact, exact, exact);
  EXPECT_EQ(choice.backend, Backend::Reference);
  ASSERT_EQ(choice.declined.size(), 2);
  EXPECT_TRUE(
      refuses([&] { attention(exact, exact, exact, AttentionOptions().backend(Backend::Flash)); },
              {choice.declined[0].reason}));
  EXPECT_TRUE(close(attention(exact, exact, exact, AttentionOptions().backend(Backend::Torch)),
                    attention(exact, exact, exact), 1e-12));

  const at::Tensor elsewhere = x.to(at::kMeta);
  EXPECT_EQ(choose_backend(elsewhere, elsewhere, elsewhere).backend, Backend::Torch);
}

TEST(BackendChoice, HasNames) {
  EXPECT_EQ(parse_backend("flash"), Backend::Flash);
  EXPECT_EQ(backend_name(Backend::Torch), "torch");
  EXPECT_TRUE(refuses([] { parse_backend("fast"); }, {"fast", "flash"}));
}

TEST(Arguments, BadInputsAreNamed) {
  const at::Tensor x = at::randn({2, 3, 4});
  EXPECT_TRUE(refuses([&] { attention({}, x, x); }, {"q must be a defined"}));
  EXPECT_TRUE(refuses([&] { attention(x, x, {}); }, {"v must be a defined"}));
  EXPECT_TRUE(refuses([&] { attention(x.to(at::kLong), x, x); }, {"float32", "Long"}));
  EXPECT_TRUE(refuses([&] { attention(x, x, x.to(at::kHalf)); }, {"v must", "Float", "Half"}));
  EXPECT_TRUE(refuses([&] { attention(x, x.to(at::kMeta), x); }, {"k must", "cpu", "meta"}));
  EXPECT_TRUE(refuses([&] { attention(x, x.to_sparse(), x); }, {"k must", "sparse"}));
  EXPECT_TRUE(refuses([&] { attention(x[0], x, x); }, {"[L,D]", "q [3, 4]"}));
  EXPECT_TRUE(refuses([&] { attention(x.mT(), x, x); }, {"same width", "q [2, 4, 3]"}));
  EXPECT_TRUE(refuses([&] { attention(x.narrow(0, 0, 1), x, x); }, {"batch", "q [1, 3, 4]"}));
}

TEST(Arguments, BadOptionsAreNamed) {
  const at::Tensor q = at::randn({2, 2, 3, 4});
  const at::Tensor k = at::randn({2, 2, 5, 4});
  const auto refused = [&](const AttentionOptions& with,
                           std::initializer_list<std::string_view> words) {
    return refuses([&] { attention(q, k, k, with); }, words);
  };
  using Options = AttentionOptions;
  EXPECT_TRUE(refused(Options().mask(at::ones({3, 5})), {"convert it to bool", "-inf", "bias"}));
  EXPECT_TRUE(refused(Options().mask(at::ones({2, 3, 5}, at::kBool)), {"ambiguous"}));
  EXPECT_TRUE(refused(Options().mask(at::ones({5, 3}, at::kBool)), {"[2, 2, 3, 5]", "[5, 3]"}));
  EXPECT_TRUE(refused(Options().bias(at::ones({3, 5}, at::kBool)), {"float", "mask"}));
  EXPECT_TRUE(refused(Options().bias(at::ones({3, 5}, at::kDouble)), {"float64 bias"}));
  EXPECT_TRUE(refused(Options().key_mask(at::ones({2, 5}, at::kLong)),
                      {"key_mask", "Long", "convert it to bool"}));
  EXPECT_TRUE(refused(Options().key_mask(at::ones({2, 3}, at::kBool)), {"[2, 5]", "[2, 3]"}));
  EXPECT_TRUE(refused(Options().segments(at::ones({2, 5}, at::kLong)), {"as many queries"}));
  EXPECT_TRUE(refused(Options().alibi(at::ones({3})), {"alibi", "[2]", "[3]"}));
  EXPECT_TRUE(refused(Options().alibi(at::ones({2}).requires_grad_()), {"constants"}));
  EXPECT_TRUE(refused(Options().sinks(at::ones({2}, at::kMeta)), {"sinks", "meta"}));
  EXPECT_TRUE(refused(Options().window(0), {"window", "0"}));
  EXPECT_TRUE(refused(Options().query_offset(INT64_MIN), {"query_offset"}));
  for (const double bad : {kNaN, kInfinity, -1.0}) {
    EXPECT_TRUE(refused(Options().softcap(bad), {"softcap"}));
    EXPECT_TRUE(refused(Options().dropout(bad), {"dropout"}));
  }
  EXPECT_TRUE(refused(Options().dropout(1), {"[0, 1)"}));
  EXPECT_TRUE(refused(Options().scale(kNaN), {"scale"}));
}

class Rotary : public OnDevice {};
HEADWISE_ON_EVERY_DEVICE(Rotary);

TEST_P(Rotary, TurnsEachPairByItsOwnAngle) {
  const RotaryOptions halves = RotaryOptions().pairing(RotaryPairing::SplitHalves);
  const at::Tensor one = floats({1}).to(at::kLong);
  const at::Tensor first = floats({1, 0, 0, 0}).view({1, 4});
  EXPECT_TRUE(holds(rotary(first, one), {std::cos(1), std::sin(1), 0, 0}));
  EXPECT_TRUE(holds(rotary(first, one, halves), {std::cos(1), 0, std::sin(1), 0}));
  const at::Tensor last = floats({0, 0, 0, 1}).view({1, 4});
  EXPECT_TRUE(holds(rotary(last, one), {0, 0, -std::sin(0.01), std::cos(0.01)}));
  EXPECT_TRUE(holds(rotary(last, one, halves), {0, -std::sin(0.01), 0, std::cos(0.01)}));
}

TEST_P(Rotary, TakesAnyStridesAndTurnsGradientsBack) {
  const at::Tensor positions = (random({2, 3}) * 50).to(at::kLong);
  const at::Tensor x = random({2, 3, 7}).slice(2, 1).requires_grad_();
  const at::Tensor grad_out = random({37}).slice(0, 1).view({2, 3, 6});
  for (const auto pairing : {RotaryPairing::Adjacent, RotaryPairing::SplitHalves}) {
    const RotaryOptions with = RotaryOptions().pairing(pairing);
    const auto results = with_gradients(rotary(x, positions, with), grad_out, {x});
    EXPECT_TRUE(close(rotary(results[0], -positions, with), x));
    EXPECT_TRUE(close(results[1], rotary(grad_out, -positions, with)));
  }
}

TEST_P(Rotary, KeepsLargePositionsApartInBFloat16) {
  const at::Tensor x = floats({1, 0, 1, 0}).view({2, 2}).to(at::kBFloat16);
  EXPECT_TRUE(holds(rotary(x, floats({256, 257}).to(at::kLong)),
                    {std::cos(256), std::sin(256), std::cos(257), std::sin(257)}, 0x1p-8));
}

TEST_P(Rotary, RefusesWhatDoesNotFit) {
  EXPECT_TRUE(refuses([] { rotary(random({2, 3}), floats({0, 1})); }, {"even", "[2, 3]"}));
  EXPECT_TRUE(refuses([] { rotary(random({2, 4}), floats({0})); }, {"positions", "[1]"}));
}

}  // namespace
}  // namespace headwise::test
