// Attention against float64, on every SIMD target that this CPU has. Arrays are allocated at
// their exact size, so that a sanitizer sees any access past an edge.
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "kernel/case.h"
#include "kernel/cpu/attention/attention.h"
#include "kernel/cpu/attention/tasks.h"
#include "kernel/oracle.h"
#include "kernel/targets.h"
#include "support/sample.h"

namespace headwise::kernel::test {
namespace {

class CpuCase : public Case {
 public:
  using Case::Case;

  void check(std::int64_t workers) {
    check([&](const ForwardResult& result) { forward(problem(), result, threads(workers)); },
          [&](const BackwardInputs& inputs, const Gradients& gradients) {
            backward(problem(), inputs, gradients, threads(workers));
          });
  }

  /// With a head in each lane, whatever the schedule would choose. The tiles' backward pass must
  /// also be able to go on from there, and so many workers make the schedule choose that.
  void check_in_lanes() {
    const auto in_lanes = [&](const auto& pass) {
      const std::int64_t kv_heads = p.batch * p.kv_heads;
      for (std::int64_t task = 0; task * vector_lanes() < kv_heads; ++task) {
        pass(nth_range(task, vector_lanes(), kv_heads));
      }
    };
    const auto forward_pass = [&](const ForwardResult& result) {
      in_lanes([&](Range heads) { run_small_forward(p, heads, result); });
    };
    check(forward_pass, [&](const BackwardInputs& inputs, const Gradients& gradients) {
      in_lanes([&](Range heads) { run_small_backward(p, heads, inputs.grad_out, gradients); });
    });
    check(forward_pass, [&](const BackwardInputs& inputs, const Gradients& gradients) {
      backward(p, inputs, gradients, backwards(1 << 16));
    });
  }

 private:
  void check(const std::function<void(const ForwardResult&)>& forward_pass,
             const std::function<void(const BackwardInputs&, const Gradients&)>& backward_pass) {
    const std::int64_t rows = p.batch * p.heads * p.queries;
    std::vector<float> out(count(out_sizes()), kNaN);
    std::vector<float> grad_q(count(q_sizes()), kNaN);
    std::vector<float> grad_k(count(k_sizes()), kNaN);
    std::vector<float> grad_v(count(v_sizes()), kNaN);
    std::vector<float> grad_bias(count(bias_sizes));
    std::vector<float> grad_sinks(rows);
    std::vector<float> grad_relative_bias(p.heads * p.relative_bias.entries);
    std::vector<Normalizer> normalizers(rows);

    forward_pass({{out.data(), dense(out_sizes())}, normalizers.data()});
    backward_pass({{out.data(), Element::Float32, dense(out_sizes())},
                   grad_out,
                   normalizers.data(),
                   grad_lse},
                  {.q = {grad_q.data(), dense(q_sizes())},
                   .k = {grad_k.data(), dense(k_sizes())},
                   .v = {grad_v.data(), dense(v_sizes())},
                   .bias = {p.bias ? grad_bias.data() : nullptr, broadcasting(bias_sizes)},
                   .sinks = p.sinks != nullptr ? grad_sinks.data() : nullptr,
                   .relative_bias = p.relative_bias ? grad_relative_bias.data() : nullptr});

    const Expected expected = solve(*this);
    std::vector<float> lse(rows);
    std::ranges::transform(normalizers, lse.begin(), [](Normalizer n) {
      return static_cast<float>(comparable(n.max + std::log(n.sum)));
    });
    expect_close("lse", lse, expected.lse, 1);

    // Products of bfloat16 round the weights, so they are held to the formula in that type.
    const bool in_pairs = p.q.type == Element::BFloat16 && has_bfloat16_products();
    const Expected formula = in_pairs ? solve(*this, Element::BFloat16) : expected;
    const auto expect = [&](const char* name, const std::vector<float>& actual,
                            std::vector<double> Expected::* result, std::int64_t terms) {
      const double of_formula = distance(formula.*result, expected.*result);
      if (of_formula > 0) {
        EXPECT_LE(distance({actual.begin(), actual.end()}, expected.*result), 2 * of_formula)
            << name;
      } else {
        expect_close(name, actual, expected.*result, terms);
      }
    };
    expect("grad_relative_bias", grad_relative_bias, &Expected::grad_relative_bias,
           p.batch * p.queries);
    expect("out", out, &Expected::out, 1);
    expect("grad_q", grad_q, &Expected::grad_q, 1);
    expect("grad_k", grad_k, &Expected::grad_k, p.group_rows());
    expect("grad_v", grad_v, &Expected::grad_v, 1);
    expect("grad_sinks", grad_sinks, &Expected::grad_sinks, 1);
    if (p.bias) {
      expect("grad_bias", grad_bias, &Expected::grad_bias,
             rows / count({bias_sizes[0], bias_sizes[1], bias_sizes[2], 1}));
    }
  }

  static double distance(const std::vector<double>& a, const std::vector<double>& b) {
    return std::sqrt(std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                                           [](double x, double y) { return (x - y) * (x - y); }));
  }

  /// Within 64 roundings of the largest value, or of a sum of `terms` that cancel. NaN fails.
  static void expect_close(const char* name, const std::vector<float>& actual,
                           const std::vector<double>& expected, std::int64_t terms) {
    double size = std::sqrt(static_cast<double>(terms));
    for (const double value : expected) {
      size = std::max(size, std::abs(value));
    }
    for (std::size_t i = 0; i < actual.size(); ++i) {
      ASSERT_NEAR(actual[i], expected[i], 64 * std::numeric_limits<float>::epsilon() * size)
          << name << '[' << i << ']';
    }
  }
};

TEST_P(Kernel, MatchesFloat64OnBothSidesOfEveryLengthEdge) {
  static_assert(kTileRows == 64 && kBlockKeys == 64, "the lengths below straddle these");
  for (const std::int64_t queries : {1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 129}) {
    for (const std::int64_t keys : {1, 3, 7, 17, 63, 64, 65, 128, 129}) {
      SCOPED_TRACE(testing::Message() << queries << " queries, " << keys << " keys");
      CpuCase c(queries * 1000 + keys);
      c.p = {.queries = queries, .keys = keys, .key_width = 16, .value_width = 5};
      c.draw_inputs();
      c.check(1);
      c.p.query_offset = keys - queries;
      c.p.reach_ahead = 0;
      c.check(2);
    }
  }
}

TEST_P(Kernel, MatchesFloat64OnBothSidesOfEveryWidthEdge) {
  for (const std::int64_t width :
       {1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 32, 33, 48, 63, 64, 65, 128, 130}) {
    for (const std::int64_t queries : {1, 23}) {
      SCOPED_TRACE(testing::Message() << queries << " queries of width " << width);
      CpuCase c(width);
      c.p = {.queries = queries, .keys = 19, .key_width = width, .value_width = width};
      c.draw_inputs();
      c.check(1);
    }
  }
}

TEST_P(Kernel, MatchesFloat64ForRandomMixesOfOptions) {
  for (const unsigned seed : sampled_seeds(120)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    CpuCase c(seed);
    c.p.batch = c.draw(1, 2);
    c.p.kv_heads = c.draw(1, 2);
    c.p.heads = c.p.kv_heads * c.draw(1, 3);
    c.p.queries = c.one_in(4) ? c.draw(1, 3) : c.draw(1, 150);
    c.p.keys = c.one_in(2) ? c.p.queries : c.draw(1, c.p.queries < 4 ? 900 : 200);
    c.p.key_width = c.one_in(4) ? 16 : c.draw(1, 20);
    c.p.value_width = c.one_in(4) ? 16 : c.draw(1, 20);
    c.draw_inputs(c.one_in(2) ? Element::Float32 : static_cast<Element>(c.draw(1, 2)));
    c.draw_options();
    c.check(c.draw(1, 4));
  }
}

/// Widths of whole vectors are read where they lie, with the heads of a token together or apart.
TEST_P(Kernel, MatchesFloat64WhenDecodingInEitherLayout) {
  for (const unsigned seed : sampled_seeds(120)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    CpuCase c(seed);
    Problem& p = c.p;
    p.batch = c.draw(1, 2);
    p.kv_heads = c.draw(1, 4);
    p.heads = p.kv_heads * c.draw(1, 4);
    p.queries = c.draw(1, 4);
    p.keys = c.draw(1, c.one_in(4) ? 600 : 150);
    p.key_width = 16 * c.draw(1, 4);
    p.value_width = c.one_in(4) ? c.draw(1, 40) : 16 * c.draw(1, 5);
    c.draw_inputs(static_cast<Element>(seed % 3));
    for (const auto& [array, width] : {std::pair{&p.k, p.key_width}, {&p.v, p.value_width}}) {
      const std::int64_t token = p.kv_heads * width;
      array->strides = c.one_in(2) ? Strides{p.keys * token, width, token, 1}
                                   : dense({p.batch, p.kv_heads, p.keys, width});
    }
    if (c.one_in(2)) {
      c.draw_options();
    } else {
      p.features = {};
      p.query_offset = p.keys - p.queries;
      p.reach_ahead = 0;
    }
    c.check(c.draw(1, 4));
  }
}

TEST_P(Kernel, MatchesFloat64ForManySmallHeads) {
  for (const unsigned seed : sampled_seeds(80)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    CpuCase c(seed);
    c.p.batch = c.draw(1, 9);
    c.p.kv_heads = c.draw(1, 4);
    c.p.heads = c.p.kv_heads * (c.one_in(3) ? 3 : 1);
    c.p.queries = c.draw(1, 13);
    c.p.keys = c.one_in(2) ? c.p.queries : c.draw(1, 18);
    c.p.key_width = c.one_in(3) ? 8 : c.draw(1, 18);
    c.p.value_width = c.one_in(3) ? 8 : c.draw(1, 18);
    c.draw_inputs(c.one_in(2) ? Element::Float32 : static_cast<Element>(c.draw(1, 2)));
    c.draw_options();
    c.check(c.draw(1, 2));

    c.p.mask = c.p.bias = {};
    c.p.alibi = c.p.sinks = nullptr;
    c.p.segments = nullptr;
    c.p.key_ranges = {};
    c.p.relative_bias = {};
    c.grad_lse = nullptr;
    c.p.softcap = 0;
    if (c.one_in(3)) {
      c.p.reach_back = c.draw(0, 6);
      c.p.reach_ahead = std::min(c.p.reach_ahead, c.p.reach_back);
    }
    c.check_in_lanes();
  }
}

TEST_P(Kernel, HandlesMoreRowsThanOnePanelHolds) {
  CpuCase c(1);
  c.p = {.queries = 9000, .keys = 3, .key_width = 40, .value_width = 40};
  c.draw_inputs();
  c.check(1);
}

/// Of 2^40 keys, only the first three blocks are memory at all.
TEST_P(Kernel, ReadsNoBlockOutsideItsRanges) {
  CpuCase c(1);
  c.p = {.queries = 70, .keys = 3 * kBlockKeys, .key_width = 16, .value_width = 16};
  c.draw_inputs();
  const std::array<Range, 2> ranges{{{INT64_MIN, 5}, {130, 3 * kBlockKeys}}};
  c.p.key_ranges = {ranges.data(), {}, 2};
  std::vector<float> expected(count(c.out_sizes()));
  std::vector<float> out(expected.size());
  std::vector<Normalizer> normalizers(c.p.queries);
  forward(c.p, {{expected.data(), dense(c.out_sizes())}, normalizers.data()}, threads(1));
  c.p.keys = std::int64_t{1} << 40;
  forward(c.p, {{out.data(), dense(c.out_sizes())}, normalizers.data()}, threads(1));
  EXPECT_EQ(out, expected);
}

TEST_P(Kernel, ReadsEveryFloat16Exactly) {
  std::vector<std::uint16_t> values(1 << 16);
  std::iota(values.begin(), values.end(), 0);
  const float zero = 0;
  const Problem problem{.value_width = std::ssize(values),
                        .q = {&zero},
                        .k = {&zero},
                        .v = {values.data(), Element::Float16, {.column = 1}}};
  std::vector<float> out(values.size());
  Normalizer normalizer{};
  forward(problem, {{out.data()}, &normalizer}, threads(1));
  for (const std::uint16_t bits : values) {
    const double expected = value_at(problem.v, 0, 0, 0, bits);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(out[bits]) : out[bits] == expected) << bits;
  }
}

TEST_P(Kernel, GivesEveryWorkerATaskWithASingleHead) {
  const std::int64_t length = 1024;
  const std::vector<float> zeros(length);
  const Input input{zeros.data(), Element::Float32, {.row = 1}};
  std::vector<float> written(length);
  const Output output{written.data(), {.row = 1}};
  std::vector<Normalizer> normalizers(length);
  std::int64_t fewest = length;
  const Workers counting{4, [&](std::int64_t tasks, const Workers::Task& /*task*/) {
                           fewest = std::min(fewest, tasks);
                         }};

  Problem problem{.queries = length, .keys = length, .q = input, .k = input, .v = input};
  forward(problem, {output, normalizers.data()}, counting);
  backward(problem, {input, input, normalizers.data()}, {output, output, output}, counting);
  problem.queries = 1;
  forward(problem, {output, normalizers.data()}, counting);
  EXPECT_EQ(fewest, counting.count);
}

INSTANTIATE_TEST_SUITE_P(Target, Kernel, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

}  // namespace
}  // namespace headwise::kernel::test
