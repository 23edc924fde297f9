// Small cases whose answers can be worked out by hand, on every backend.
#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <cstdlib>
#include <numbers>

#include "headwise/nn/dot_product.h"
#include "ops/autocast.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

constexpr double kLn2 = std::numbers::ln2;

class KnownAnswers : public OnDevice {
 protected:
  /// q = k = 0 and v = 1, 2, ..., S, so each output is the mean of the visible values.
  struct Means {
    at::Tensor q, k, v;

    Means(std::int64_t queries, std::int64_t keys)
        : q(at::zeros({1, 1, queries, 1}, device()).requires_grad_()),
          k(at::zeros({1, 1, keys, 1}, device()).requires_grad_()),
          v((at::ones_like(k).cumsum(2)).requires_grad_()) {}

    at::Tensor attend(const AttentionOptions& with) const { return attention(q, k, v, with); }

    bool gradients_are_finite(const AttentionOptions& with) const {
      attend(with).sum().backward();
      return at::cat({q.grad(), k.grad(), v.grad()}, 2).isfinite().all().item<bool>();
    }
  };

  static at::Tensor column(const std::vector<double>& values) {
    return floats(values).view({-1, 1});
  }
  static at::Tensor row(const std::vector<double>& values) { return floats(values).view({1, -1}); }
  static at::Tensor derivative(const at::Tensor& of, const at::Tensor& in) {
    return torch::autograd::grad({of.sum()}, {in}, {}, true, /*create_graph=*/true)[0];
  }

  /// The CUDA kernel gets float16 from autocast, and the tolerance that `RandomCase` gives it.
  void SetUp() override {
    OnDevice::SetUp();
    if (is_cuda_kernel()) {
      autocast_.emplace(at::kCUDA, at::kHalf);
    }
  }
  static testing::AssertionResult close(const at::Tensor& actual, const at::Tensor& expected,
                                        double tolerance = 1e-5) {
    if (is_cuda_kernel() && tolerance > 0) {
      tolerance = std::max(tolerance, 4 * 0x1p-10 * expected.abs().max().item<double>());
    }
    return test::close(actual, expected, tolerance);
  }
  static testing::AssertionResult holds(const at::Tensor& actual,
                                        const std::vector<double>& expected,
                                        double tolerance = 1e-5) {
    return close(actual.defined() ? actual.flatten() : actual, at::tensor(expected), tolerance);
  }

 private:
  std::optional<ops::AutocastScope> autocast_;
};
HEADWISE_ON_EVERY_BACKEND(KnownAnswers);
HEADWISE_ON_THE_CUDA_KERNEL(KnownAnswers);

TEST_P(KnownAnswers, ABoolMaskHides) {
  const Means u(3, 3);
  const AttentionOptions past = options().mask(at::ones({3, 3}, device()).tril() != 0);
  EXPECT_TRUE(holds(u.attend(past), {1, 1.5, 2}));
  EXPECT_TRUE(close(attention_weights(u.q, u.k, past).triu(1), at::zeros({1, 1, 3, 3}), 0));
}

TEST_P(KnownAnswers, CausalLinesUpTheLastQueryAndKey) {
  EXPECT_TRUE(holds(Means(1, 5).attend(options().causal(true)), {3}));
  EXPECT_TRUE(holds(Means(2, 5).attend(options().causal(true)), {2.5, 3}));
  EXPECT_TRUE(holds(Means(5, 2).attend(options().causal(true)), {0, 0, 0, 1, 1.5}));
  EXPECT_TRUE(holds(Means(2, 5).attend(options().causal(true).query_offset(0)), {1, 1.5}));
}

TEST_P(KnownAnswers, AQueryThatSeesOnlyPaddingGivesZeros) {
  const Means u(4, 4);
  const AttentionOptions padded = options().causal(true).key_mask(row({0, 1, 1, 1}) != 0);
  EXPECT_TRUE(holds(u.attend(padded), {0, 2, 2.5, 3}));
  EXPECT_TRUE(holds(attention_weights(u.q, u.k, padded)[0][0][0], {0, 0, 0, 0}, 0));
  EXPECT_TRUE(u.gradients_are_finite(padded));
}

TEST_P(KnownAnswers, AWindowCountsTheQuerysOwnKey) {
  EXPECT_TRUE(holds(Means(4, 4).attend(options().causal(true).window(2)), {1, 1.5, 2.5, 3.5}));
  EXPECT_TRUE(holds(Means(4, 4).attend(options().window(2)), {1.5, 2, 3, 3.5}));
  EXPECT_TRUE(holds(Means(2, 4).attend(options().window(INT64_MAX)), {2.5, 2.5}));
}

TEST_P(KnownAnswers, SegmentsSeeOnlyThemselves) {
  const at::Tensor segments = row({0, 0, 1, 1, 1}).to(at::kLong);
  for (const at::Tensor& ids : {segments, segments.to(at::kInt), segments * (1LL << 32)}) {
    EXPECT_TRUE(
        holds(Means(5, 5).attend(options().causal(true).segments(ids)), {1, 1.5, 3, 3.5, 4}));
  }
}

TEST_P(KnownAnswers, ABiasCountsInEveryMode) {
  const Means u(1, 3);
  const AttentionOptions biased = options().bias(row({kLn2, kLn2, 2 * kLn2}));
  ScaledDotProductAttention module;
  EXPECT_TRUE(holds(module(u.q, u.k, u.v, biased), {2.25}));
  module->eval();
  EXPECT_TRUE(holds(module(u.q, u.k, u.v, biased), {2.25}));
  const torch::NoGradGuard no_grad;
  EXPECT_TRUE(holds(module(u.q, u.k, u.v, biased), {2.25}));
}

TEST_P(KnownAnswers, ABiasAloneGetsItsGradient) {
  const Means u(1, 3);
  const at::Tensor bias = row({0, 0, 0}).requires_grad_();
  attention(u.q.detach(), u.k.detach(), u.v.detach(), options().bias(bias)).sum().backward();
  EXPECT_TRUE(holds(bias.grad(), {-1.0 / 3, 0, 1.0 / 3}));
}

TEST_P(KnownAnswers, AnyFiniteBiasIsAnOrdinaryNumber) {
  for (const float extreme :
       {std::numeric_limits<float>::lowest(), std::numeric_limits<float>::max()}) {
    const Means u(1, 4);
    const at::Tensor out = u.attend(options().bias(at::full({1, 4}, extreme, device())));
    out.sum().backward();
    EXPECT_TRUE(holds(out, {2.5}));
    EXPECT_TRUE(holds(u.v.grad(), {0.25, 0.25, 0.25, 0.25}));
  }
}

TEST_P(KnownAnswers, ABiasOfMinusInfinityHides) {
  const Means u(2, 2);
  const AttentionOptions biased =
      options().bias(floats({-kInfinity, -kInfinity, -kInfinity, 0}).view({2, 2}));
  EXPECT_TRUE(holds(u.attend(biased), {0, 2}));
  EXPECT_TRUE(u.gradients_are_finite(biased));
}

TEST_P(KnownAnswers, NaNInPaddingReachesNothing) {
  for (const std::int64_t padding : {2, 1}) {
    const Means u(1, 3);
    u.k.detach().select(2, padding).fill_(kNaN);
    u.v.detach().select(2, padding).fill_(kNaN);
    const AttentionOptions padded = options().key_mask(row({0, 1, 2}) != padding);
    EXPECT_TRUE(holds(u.attend(padded), {padding == 2 ? 1.5 : 2}));
    EXPECT_TRUE(u.gradients_are_finite(padded));
  }
}

TEST_P(KnownAnswers, AmongManySmallHeadsNaNStaysInItsOwnRow) {
  const at::Tensor real = at::arange(6, device()) < at::arange(64, device()).unsqueeze(1) % 7;
  const at::Tensor padding = ~real.view({64, 1, 6, 1});
  const auto results = [&](double in_padding, double in_a_query) {
    torch::manual_seed(0);
    const std::vector inputs{random({64, 2, 6, 4}),
                             random({64, 2, 6, 4}).masked_fill(padding, in_padding),
                             random({64, 2, 6, 4}).masked_fill(padding, in_padding)};
    inputs[0][3][1][2].fill_(in_a_query);
    std::ranges::for_each(inputs, [](const at::Tensor& x) { x.requires_grad_(); });
    return with_gradients(attention(inputs[0], inputs[1], inputs[2], options().key_mask(real)),
                          random({64, 2, 6, 4}), inputs);
  };
  const std::vector clean = results(0, 1);
  const std::vector dirty = results(kNaN, 1);
  for (std::size_t i = 0; i < clean.size(); ++i) {
    EXPECT_TRUE(close(dirty[i], clean[i])) << i;
  }
  const at::Tensor out = results(0, kNaN)[0].isnan();
  EXPECT_TRUE(out[3][1][2].all().item<bool>());
  EXPECT_EQ(out.sum().item<int>(), 4);
}

TEST_P(KnownAnswers, NaNInARealQueryIsNotHidden) {
  for (const std::int64_t keys : {3, 16, 70, 600}) {
    const at::Tensor real = at::ones({1, keys}, device()) != 0;
    for (const AttentionOptions& with :
         {options(), options().causal(true), options().softcap(2), options().key_mask(real)}) {
      for (const std::int64_t queries : {std::int64_t{2}, keys}) {
        const Means u(queries, keys);
        u.q.detach().select(2, 0).fill_(kNaN);
        const at::Tensor is_nan = u.attend(with).isnan().flatten();
        EXPECT_TRUE(holds(is_nan.narrow(0, 0, 2), {1, 0})) << queries << " x " << keys;
      }
    }
  }
}

TEST_P(KnownAnswers, ASinkJoinsOnlyTheDenominator) {
  const at::Tensor sinks = floats({0}).requires_grad_();
  const at::Tensor out = Means(1, 3).attend(options().sinks(sinks));
  out.sum().backward();
  EXPECT_TRUE(holds(out, {1.5}));
  EXPECT_TRUE(holds(sinks.grad(), {-0.375}));
  EXPECT_TRUE(holds(Means(1, 3).attend(options().sinks(floats({-kInfinity}))), {2}));
}

TEST_P(KnownAnswers, AlibiHalvesAWeightForEachStepAway) {
  EXPECT_TRUE(holds(Means(3, 3).attend(options().alibi(floats({kLn2}))), {11.0 / 7, 2, 17.0 / 7}));
}

TEST_P(KnownAnswers, AlibiIsAsAccurateFarFromTheKeys) {
  constexpr std::int64_t kFar = 1 << 25;
  const AttentionOptions halving = options().alibi(floats({kLn2}));
  const auto at_offset = [](AttentionOptions with, std::int64_t offset) {
    return Means(2, 3).attend(with.query_offset(offset));
  };
  EXPECT_TRUE(holds(at_offset(halving, kFar), {17.0 / 7, 17.0 / 7}));
  EXPECT_TRUE(holds(at_offset(halving, -kFar), {11.0 / 7, 11.0 / 7}));
  EXPECT_TRUE(holds(at_offset(AttentionOptions(halving).window(kFar), kFar), {8.0 / 3, 3}));
  // Each key's score is within 1e-7 of -1, as the sink's is.
  EXPECT_TRUE(holds(at_offset(options().alibi(floats({1.0 / kFar})).sinks(floats({-1})), kFar),
                    {1.5, 1.5}));
}

TEST_P(KnownAnswers, SoftcapBoundsTheScores) {
  const at::Tensor out =
      attention(column({1}), column({100, 0}), column({1, 2}), options().scale(1).softcap(2));
  EXPECT_TRUE(holds(out, {1 + 1 / (1 + std::exp(2))}));  // 1.1192
}

TEST_P(KnownAnswers, SecondDerivativesAreRight) {
  const at::Tensor q = column({std::log(3)}).requires_grad_();
  const at::Tensor out = attention(q, column({0, 1}), column({0, 1}), options().scale(1));
  const at::Tensor first = derivative(out, q);
  EXPECT_TRUE(holds(out, {0.75}));
  EXPECT_TRUE(holds(first, {0.1875}));
  EXPECT_TRUE(holds(derivative(first, q), {-0.09375}));
}

TEST_P(KnownAnswers, SecondDerivativesCountASharedInputOnce) {
  const auto second = [](const at::Tensor& x, AttentionOptions with) {
    const at::Tensor out = attention(x, x, x, with.causal(true).window(200));
    return derivative(derivative(out.square(), x).square(), x);
  };
  for (const std::int64_t length : {5, 300}) {
    const at::Tensor x = random({length, 4}).requires_grad_();
    const at::Tensor expected = second(x.to(at::kDouble), {});
    EXPECT_TRUE(close(second(x, options()), expected, 1e-5 * expected.abs().max().item<double>()));
  }
}

TEST_P(KnownAnswers, NeighbouringHeadsShareKeysAndValues) {
  const at::Tensor q = at::zeros({1, 4, 1, 1}, device());
  const at::Tensor two = floats({10, 20}).view({1, 2, 1, 1});
  const at::Tensor three = at::zeros({1, 3, 1, 1}, device());
  EXPECT_TRUE(holds(attention(q, two, two, options()), {10, 10, 20, 20}));
  EXPECT_TRUE(refuses([&] { attention(q, three, three, options()); },
                      {"multiple", "[1, 4, 1, 1]", "[1, 3, 1, 1]"}));
}

TEST_P(KnownAnswers, EmptyInputsWork) {
  for (const auto [batch, queries, keys] : {std::array{0, 2, 3}, {2, 0, 3}, {2, 3, 0}}) {
    const at::Tensor q = random({batch, 4, queries, 4}).requires_grad_();
    const at::Tensor k = random({batch, 2, keys, 4}).requires_grad_();
    const AttentionOptions many = options()
                                      .causal(true)
                                      .dropout(0.5)
                                      .sinks(random({4}))
                                      .bias(random({queries, keys}))
                                      .key_mask(random({batch, keys}) > 0);
    for (const AttentionOptions& with : {options(), many}) {
      const auto results = with_gradients(attention(q, k, k, with), at::ones_like(q), {q, k});
      EXPECT_TRUE(close(results[0], at::zeros_like(q), 0));
      EXPECT_TRUE(close(results[1], at::zeros_like(q), 0));
      EXPECT_TRUE(close(results[2], at::zeros_like(k), 0));
    }
  }
}

TEST_P(KnownAnswers, UnequalKeysAndValuesShowBothShapes) {
  EXPECT_TRUE(refuses([] { attention(random({2, 4}), random({5, 4}), random({6, 4}), options()); },
                      {"k [5, 4]", "v [6, 4]"}));
}

TEST_P(KnownAnswers, StridesChangeNothing) {
  const at::Tensor q = random({2, 3, 9, 16}).slice(3, 0, 16, 2).requires_grad_();
  const at::Tensor k = random({1, 1, 7, 8}).expand({2, 3, 7, 8}).requires_grad_();
  const at::Tensor v = at::_neg_view(random({2, 3, 8, 7}).mT()).requires_grad_();
  const at::Tensor grad_out = random({1, 1, 1, 1}).expand({2, 3, 9, 8});
  const auto dense = [](const at::Tensor& x) { return x.clone(at::MemoryFormat::Contiguous); };
  for (const AttentionOptions& with : {options(), options().mask(random({7, 9}).mT() > 0)}) {
    const auto strided = with_gradients(attention(q, k, v, with), grad_out, {q, k, v});
    const auto expected =
        with_gradients(attention(dense(q), dense(k), dense(v), with), dense(grad_out), {q, k, v});
    for (std::size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(close(strided[i], expected[i])) << i;
    }
  }
}

TEST_P(KnownAnswers, AutocastChoosesTheTypeAndKeepsTheGradients) {
  const at::Tensor x = random({2, 2, 9, 8}).requires_grad_();
  const auto expected = with_gradients(attention(x, x, x, options()), x.detach(), {x});
  const ops::AutocastScope autocast(device().type(), at::kBFloat16);
  const auto actual =
      with_gradients(attention(x, x.to(at::kBFloat16), x, options()), x.detach(), {x});
  EXPECT_EQ(actual[0].scalar_type(), at::kBFloat16);
  EXPECT_TRUE(ops::autocast_is_on(device().type()));
  for (const int i : {0, 1}) {  // within four roundings of the largest value
    EXPECT_TRUE(close(actual[i], expected[i], expected[i].abs().max().item<double>() / 64));
  }
}

TEST_P(KnownAnswers, DropoutFollowsTheSeedAndTheRate) {
  const at::Tensor zeros = at::zeros({2, 4, 64, 64}, device());
  const at::Tensor identity = at::eye(64, device()).expand_as(zeros);  // the output is the weights
  const auto weights = [&] { return attention(zeros, zeros, identity, options().dropout(0.25)); };
  torch::manual_seed(1);
  const at::Tensor first = weights();
  EXPECT_FALSE(weights().equal(first));
  torch::manual_seed(1);
  EXPECT_TRUE(weights().equal(first));

  // Each bound is about four standard deviations.
  const at::Tensor dropped = (first == 0).to(at::kFloat);
  EXPECT_TRUE(close(first, (1 - dropped) / 64 / 0.75));
  EXPECT_TRUE(holds(dropped.mean(), {0.25}, 0.01));
  for (std::int64_t dim = 0; dim < 4; ++dim) {
    EXPECT_TRUE(holds((dropped * dropped.roll(1, dim)).mean(), {0.0625}, 0.008)) << dim;
  }
}

TEST_P(KnownAnswers, OffsetsPastTwoToThe31AreRight) {
  if (std::getenv("HEADWISE_LARGE_TESTS") == nullptr) {
    GTEST_SKIP() << "needs up to 10 GB of memory; set HEADWISE_LARGE_TESTS=1";
  }
  // Three sequences, spread over a tensor of more than 2^31 elements.
  const at::TensorOptions type =
      at::device(device()).dtype(is_cuda_kernel() ? at::kHalf : at::kFloat);
  const at::Tensor huge = at::empty({3, (1LL << 30) + 64}, type);
  const at::Tensor x = huge.narrow(1, huge.size(1) - 640, 640).view({3, 2, 20, 16});
  x.copy_(random(x.sizes())).requires_grad_();
  const at::Tensor copy = x.detach().to(at::kDouble).requires_grad_();
  const auto actual = with_gradients(attention(x, x, x, options()), x.detach(), {x});
  const auto expected = with_gradients(attention(copy, copy, copy), copy.detach(), {copy});
  EXPECT_TRUE(close(actual[0], expected[0]));
  EXPECT_TRUE(close(actual[1], expected[1], 1e-4));
}

}  // namespace
}  // namespace headwise::test
