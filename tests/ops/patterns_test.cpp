// Ranges, relative biases and attention in parts, against the dense tensors that they stand for.
#include <torch/csrc/autograd/autograd.h>

#include "headwise/headwise.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

class Patterns : public OnDevice {
 protected:
  static at::Tensor integers(const std::vector<std::int64_t>& values, at::IntArrayRef sizes) {
    return at::tensor(values).view(sizes).to(device());
  }
  /// With equal scores, each query's mean of the numbers of the keys that it sees.
  static at::Tensor means(std::int64_t queries, std::int64_t keys, const AttentionOptions& with) {
    const at::Tensor numbers = at::arange(keys, device()).to(at::kFloat).unsqueeze(1);
    return attention(numbers.new_zeros({queries, 1}), numbers, numbers, with);
  }
};
HEADWISE_ON_EVERY_BACKEND(Patterns);

TEST_P(Patterns, RangesMayBeEmptyOverlapAndLieAnywhere) {
  const at::Tensor ranges =
      integers({4,         6, 0, 1,         /**/ 1,         4,         2, 5, /**/ 3, 3, 5, 2, /**/
                INT64_MIN, 2, 7, INT64_MAX, /**/ INT64_MAX, INT64_MIN, 9, 99},
               {5, 2, 2});
  EXPECT_TRUE(holds(means(5, 9, options().key_ranges(ranges)), {3, 2.5, 0, 4, 0}));
  EXPECT_TRUE(holds(means(5, 9, options().key_ranges(ranges.slice(1, 0, 0))), {0, 0, 0, 0, 0}));
}

TEST_P(Patterns, QueriesHaveSegmentsOfTheirOwn) {
  const auto with = options().segments(integers({0, 0, 1, 1, 1}, {5}));
  EXPECT_TRUE(holds(means(3, 5, AttentionOptions(with).query_segments(integers({1, 7, 0}, {3}))),
                    {3, 0, 0.5}));
}

TEST_P(Patterns, ARelativeBiasIsTheDenseOneAtAnyOffset) {
  const at::Tensor q = random({1, 2, 5, 4});
  const at::Tensor k = random({1, 2, 7, 4});
  const at::Tensor table = random({2, 41}).requires_grad_();
  for (const std::int64_t offset : {-30, -12, 0, 2, 15, 40}) {
    const at::Tensor ahead =
        at::arange(7, device()) - at::arange(offset, offset + 5, device()).unsqueeze(1);
    const at::Tensor dense =
        table.index({at::indexing::Slice(), ahead.clamp(-20, 20) + 20}).unsqueeze(0);
    const auto results = [&](AttentionOptions with) {
      with.query_offset(offset).alibi(floats({0.1, 0.02}));
      return with_gradients(attention(q, k, k, with), q, {table});
    };
    const auto actual = results(options().relative_bias(table));
    const auto expected = results(AttentionOptions().backend(Backend::Reference).bias(dense));
    EXPECT_TRUE(close(actual[0], expected[0])) << offset;
    EXPECT_TRUE(close(actual[1], expected[1])) << offset;
  }
}

TEST_P(Patterns, TheLogSumExpCountsTheSinkAndIsMinusInfinityWithNoKey) {
  const at::Tensor x = at::zeros({3, 1}, device());
  const auto with = options().causal(true).query_offset(-1).dropout(0.5);
  EXPECT_TRUE(holds(attention_with_lse(x, x, x, with).lse.exp(), {0, 1, 2}));
  EXPECT_TRUE(holds(
      attention_with_lse(x, x, x, AttentionOptions(with).sinks(floats({0}))).lse.exp(), {1, 2, 3}));
  EXPECT_TRUE(
      holds(attention_with_lse(x, x.slice(0, 0, 0), x.slice(0, 0, 0), with).lse.exp(), {0, 0, 0}));
}

TEST_P(Patterns, MergedPartsAreTheWholeCall) {
  constexpr std::int64_t kLength = 300;  // past a block on a CPU
  const std::vector<at::Tensor> x{random({1, 2, kLength, 4}).requires_grad_(),
                                  random({1, 1, kLength, 4}).requires_grad_(),
                                  random({2, 9}).requires_grad_(), random({2}).requires_grad_()};
  for (const bool has_sinks : {false, true}) {
    const auto over = [&](std::int64_t begin, std::int64_t end) {
      const at::Tensor keys = x[1].slice(2, begin, end);
      return attention_with_lse(x[0], keys, keys,
                                options()
                                    .causal(true)
                                    .query_offset(-2 - begin)
                                    .alibi(floats({0.01, 0}))
                                    .relative_bias(x[2])
                                    .sinks(has_sinks && end == kLength ? x[3] : at::Tensor()));
    };
    const auto results = [&](const AttentionWithLse& pair) {
      const at::Tensor both = pair.output + pair.lse.clamp_min(-9).unsqueeze(3);
      return with_gradients(both, x[0].detach(), {x.begin(), x.end() - (has_sinks ? 0 : 1)});
    };
    const auto actual = results(merge_attention({over(0, 70), over(299, kLength), over(70, 299)}));
    const auto expected = results(over(0, kLength));
    for (std::size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(close(actual[i], expected[i],
                        1e-5 * std::max(1.0, expected[i].abs().max().item<double>())))
          << i;
    }
  }
}

TEST_P(Patterns, AnExpandedBiasGivesEveryGradientThatIsAskedFor) {
  const at::Tensor x = random({2, 3, 300, 4});
  const at::Tensor source = random({3, 1, 300}).requires_grad_();
  const auto loss = [&](const at::Tensor& bias) {
    return attention(x, x, x, options().bias(bias)).sin().sum();
  };
  const auto expanded = [&] { return source.expand({2, 3, 300, 300}); };
  const at::Tensor dense = expanded().contiguous();
  const auto expected = torch::autograd::grad({loss(dense)}, {dense, source});
  EXPECT_TRUE(close(torch::autograd::grad({loss(expanded())}, {source})[0], expected[1], 1e-3));

  const at::Tensor asked = expanded();
  EXPECT_TRUE(close(torch::autograd::grad({loss(asked)}, {asked})[0], expected[0]));
  const at::Tensor retained = expanded();
  const at::Tensor later = loss(retained);
  retained.retain_grad();
  later.backward();
  EXPECT_TRUE(close(retained.grad(), expected[0]));
  EXPECT_TRUE(close(source.grad(), expected[1], 1e-3));
}

TEST(PatternArguments, AreRefusedByName) {
  const at::Tensor x = at::zeros({2, 3, 5, 4});
  const auto refused = [&](const AttentionOptions& with, const char* words) {
    return refuses([&] { attention(x, x, x, with); }, {words});
  };
  const auto ranges = [](at::IntArrayRef sizes) {
    return AttentionOptions().key_ranges(at::zeros(sizes, at::kLong));
  };
  EXPECT_TRUE(refused(ranges({2, 5, 1, 2}), "ambiguous"));
  EXPECT_TRUE(refused(ranges({1, 2, 5, 1, 2}), "[B,H,L,R,2]"));
  EXPECT_TRUE(refused(ranges({1, 1, 5, 1, 3}), "[B,H,L,R,2]"));
  EXPECT_TRUE(refused(AttentionOptions().key_ranges(at::zeros({5, 1, 2})), "integers"));
  EXPECT_TRUE(refused(AttentionOptions().relative_bias(at::zeros({3, 4})), "[H,2N+1]"));
  EXPECT_TRUE(
      refused(AttentionOptions().query_segments(at::zeros({2, 5}, at::kLong)), "need segments"));
  EXPECT_TRUE(refuses([&] { merge_attention({{x, x}}); }, {"without its last size"}));
  EXPECT_TRUE(refuses([] { tree_ranges({-1, 1}); }, {"parent of node 1"}));
  EXPECT_TRUE(refuses([] { neighbourhood_ranges(5, 5, 4); }, {"odd"}));
}

}  // namespace
}  // namespace headwise::test
