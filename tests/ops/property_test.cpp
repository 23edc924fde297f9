// Every backend against the float64 reference, and the reference against finite differences.
#include "ops/attention/compiled_passes.h"
#include "ops/attention/passes.h"
#include "ops/random_case.h"
#include "support/sample.h"

namespace headwise::test {
namespace {

class Properties : public OnDevice {};
HEADWISE_ON_EVERY_BACKEND(Properties);

TEST_P(Properties, MatchFloat64OnBothSidesOfTileAndBlockEdges) {
  const std::vector<std::int64_t> widths{1, 7, 8, 9, 15, 16, 17, 33, 63, 64, 65};
  std::size_t turn = 0;
  for (const std::int64_t queries : {1, 4, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257}) {
    for (const std::int64_t keys : {1, 15, 17, 63, 64, 65, 129, 257}) {
      ++turn;
      RandomCase c({.queries = queries,
                    .keys = keys,
                    .key_width = widths[turn % widths.size()],
                    .value_width = widths[turn / 2 % widths.size()]},
                   device());
      for (const bool causal : {false, true}) {
        c.options = options().causal(causal);
        c.check(attention);
      }
    }
  }
}

TEST_P(Properties, MatchFloat64ForRandomShapesStridesTypesAndOptions) {
  for (const unsigned seed : sampled_seeds(300)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const std::array types{at::kFloat, at::kFloat, at::kBFloat16, at::kHalf};
    RandomCase c(seed, device(), seed % 5 == 0 ? 600 : 90, types[seed % 4]);
    c.options.backend(GetParam().backend);
    if (device().is_cuda() && GetParam().backend == Backend::Torch) {
      c.options.dropout(0);  // a GPU kernel draws its own pattern
    }
    c.check(seed % 3 == 0 ? attention_and_lse : attention);
  }
}

TEST_P(Properties, GiveTangentsThatMatchFloat64) {
  for (const unsigned seed : sampled_seeds(60)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    RandomCase c(seed, device(), seed % 20 == 0 ? 1200 : 60,
                 seed % 4 == 3 ? at::kHalf : at::kFloat);
    c.options.backend(GetParam().backend);
    // With its gradients, which are second derivatives.
    c.check(seed % 3 == 0 ? tangent_with_lse : tangent_of_attention);
  }
}

// These are what Python's operators run, and Python cannot load the stand-in for CUDA.
TEST_P(Properties, HoldWhenThePassesRunApart) {
  const auto attend = [](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                         const AttentionOptions& with) {
    ops::Call whole = ops::checked_call("attention", q, k, v, with);
    whole.seed = at::full({}, 7, q.options().dtype(at::kLong));
    const Backend backend = with.backend();
    const ops::Passes passes{
        [=](const ops::Call& call) { return ops::compiled_forward(call, backend); },
        [=](const ops::Call& call, const auto&... rest) {
          return ops::compiled_backward(call, backend, rest...);
        }};
    return ops::recorded_forward(passes, whole)[0];
  };
  for (const unsigned seed : sampled_seeds(60)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    RandomCase c(seed, device(), 60, seed % 2 == 0 ? at::kHalf : at::kFloat);
    c.options.backend(GetParam().backend);
    c.check(attend);
  }
}

TEST(Reference, MatchesFiniteDifferences) {
  constexpr double kStep = 1e-6;
  for (const unsigned seed : sampled_seeds(100)) {
    const RandomCase c(seed, at::kCPU, 7, at::kDouble);
    const std::vector<at::Tensor> inputs = c.trainables();
    const auto attend = seed % 3 == 0 ? attention_and_lse : attention;
    const auto results = with_gradients(c.run(attend), c.grad_out, inputs);
    const torch::NoGradGuard no_grad;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const at::Tensor direction = at::randn_like(inputs[i]);
      const auto loss_after = [&](double step) {
        inputs[i].add_(direction, step);
        const at::Tensor loss = (c.run(attend) * c.grad_out).sum();
        inputs[i].sub_(direction, step);
        return loss;
      };
      EXPECT_TRUE(close((results[i + 1] * direction).sum(),
                        (loss_after(kStep) - loss_after(-kStep)) / (2 * kStep), 1e-6))
          << "seed " << seed << ", input " << i;
    }
  }
}

TEST(Flash, RepeatsBitForBit) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    const RandomCase c(seed, at::kCPU, 400, at::kFloat);
    const auto first = with_gradients(c.run(attention), c.grad_out, c.trainables());
    const auto second = with_gradients(c.run(attention), c.grad_out, c.trainables());
    for (std::size_t i = 0; i < first.size(); ++i) {
      EXPECT_TRUE(first[i].equal(second[i])) << "seed " << seed << ", result " << i;
    }
  }
}

TEST(Flash, NoticesAMaskThatChangedBeforeTheBackwardPass) {
  const at::Tensor x = at::randn({3, 4}).requires_grad_();
  const at::Tensor mask = at::ones({3, 3}, at::kBool);
  const at::Tensor out = attention(x, x, x, AttentionOptions().mask(mask));
  mask.fill_(false);
  EXPECT_TRUE(refuses([&] { out.sum().backward(); }, {"inplace"}));
}

}  // namespace
}  // namespace headwise::test
