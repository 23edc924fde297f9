// The benchmarks' counting and checking. No test here depends on a clock.
#include "bench/attention_case.h"
#include "bench/comparison.h"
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

TEST(Chart, KeepsTextAsTextAndSkipsWhatItCannotPlace) {
  const std::string svg = charts::to_svg(
      charts::LineChart{"a <b> & c", "x", "y", {{"one", {{1, 1}, {2, kNaN}}}, {"none", {}}}});
  EXPECT_NE(svg.find("a &#60;b&#62; &#38; c"), std::string::npos);
  EXPECT_EQ(svg.find("nan"), std::string::npos);
}

}  // namespace
}  // namespace headwise::test
