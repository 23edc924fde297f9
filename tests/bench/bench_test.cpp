// The benchmarks' counting and checking. No test here depends on a clock.
#include "bench/attention_case.h"
#include "bench/comparison.h"
#include "charts/axis.h"
#include "charts/chart.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

TEST(Bench, CountsOnlyVisiblePairs) {
  const auto pairs = [](bench::AttentionCase c) {
    c.heads = c.width = 1;
    return c.with_defaults().forward_operations() / 4;
  };
  EXPECT_EQ(pairs({.queries = 6}), 36);
  EXPECT_EQ(pairs({.queries = 6, .causal = true}), 21);
  EXPECT_EQ(pairs({.queries = 6, .causal = true, .window = 2}), 11);
  EXPECT_EQ(pairs({.queries = 6, .causal = true, .segments = 2}), 12);
  EXPECT_EQ(pairs({.queries = 2, .keys = 5, .causal = true}), 9);
  EXPECT_EQ(pairs({.batch = 2, .queries = 6, .padded = true}), 54);
}

TEST(Bench, AgreementCanFail) {
  const auto agrees = [](const std::vector<double>& result) {
    const double off = bench::difference(at::tensor(result), at::tensor({1.0, 2.0})).largest;
    return bench::ContenderResult{.gradient_difference = off}.agrees(1e-4);
  };
  EXPECT_TRUE(agrees({1, 2.0001}));
  EXPECT_FALSE(agrees({1, 2.001}));
  EXPECT_FALSE(agrees({kNaN, 2}));
}

TEST(Bench, PeakMemorySeesWhatWasFreedAgain) {
  EXPECT_NEAR(bench::peak_memory(at::kCPU, [] { at::ones({10'000'000}); }), 40e6, 5e6);
}

TEST(Chart, HasRoundTicksOnEveryScale) {
  const auto ticks = [](charts::Scale scale, double least, double most) {
    charts::Axis axis(0, 1, scale);
    axis.include(least);
    axis.include(most);
    return c10::Join(" ", axis.ticks());
  };
  using enum charts::Scale;
  EXPECT_EQ(ticks(Linear, -0.1, 0.3), "-0.1 -0.05 0 0.05 0.1 0.15 0.2 0.25 0.3");
  EXPECT_EQ(ticks(Log, 2.3, 2.95), "2.3 2.4 2.5 2.6 2.7 2.8 2.9");
  EXPECT_EQ(ticks(Log, 0.03, 3), "0.05 0.1 0.2 0.5 1 2");
  EXPECT_EQ(ticks(Log, 0.0005, 3), "0.001 0.01 0.1 1");
  EXPECT_EQ(ticks(Doubling, 20, 512), "32 64 128 256 512");
  EXPECT_EQ(ticks(Linear, 7, 7), "7");
}

TEST(Chart, KeepsTextAsTextAndSkipsWhatItCannotPlace) {
  const std::string svg = charts::to_svg(
      charts::LineChart{"a <b> & c", "x", "y", {{"one", {{1, 1}, {2, kNaN}}}, {"none", {}}}});
  EXPECT_NE(svg.find("a &#60;b&#62; &#38; c"), std::string::npos);
  EXPECT_EQ(svg.find("nan"), std::string::npos);
}

}  // namespace
}  // namespace headwise::test
