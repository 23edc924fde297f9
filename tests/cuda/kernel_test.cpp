// The CUDA kernel against float64. The same cases run on the emulator and on a real GPU.
#include <gtest/gtest.h>

#include "cuda/device_case.h"
#include "kernel/range.h"
#include "support/sample.h"

namespace headwise::kernel::test {
namespace {

Element type_for(std::int64_t turn) { return turn % 2 == 0 ? Element::BFloat16 : Element::Float16; }

class CudaKernel : public testing::TestWithParam<int> {
 protected:
  static void draw_everything(Case& c) {
    Problem& p = c.p;
    p.batch = c.draw(1, 2);
    p.kv_heads = c.draw(1, 2);
    p.heads = p.kv_heads * c.draw(1, 3);
    p.queries = c.draw(1, c.one_in(8) ? 200 : 80);
    p.keys = c.one_in(2) ? p.queries : c.draw(1, c.one_in(8) ? 200 : 80);
    p.key_width = cuda::kChunk * c.draw(1, c.one_in(4) ? 16 : 6);
    p.value_width = c.one_in(2) ? p.key_width : cuda::kChunk * c.draw(1, c.one_in(4) ? 16 : 6);
    c.draw_inputs();
    c.draw_options();
    p.scale *= c.one_in(10) ? -1 : 1;
  }
};

TEST_P(CudaKernel, MatchesFloat64OnBothSidesOfEveryTileEdge) {
  const std::array lengths{1, 7, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129};
  const std::array widths{8, 32, 40, 64, 72, 128, 24};
  unsigned turn = 0;
  for (const std::int64_t queries : lengths) {
    for (const std::int64_t keys : lengths) {
      SCOPED_TRACE(testing::Message() << queries << " queries, " << keys << " keys");
      if (!is_sampled(++turn)) {
        continue;
      }
      Case c(turn);
      c.p = {.queries = queries, .keys = keys, .key_width = widths[turn % widths.size()]};
      c.p.value_width = c.p.key_width;
      c.draw_inputs();
      c.p.query_offset = keys - queries;
      c.p.reach_ahead = c.one_in(2) ? 0 : kUnlimited;
      c.p.softcap = c.one_in(3) ? 5 : 0;  // which chooses the variants with all options
      DeviceCase(c, type_for(c.draw(0, 1)), GetParam()).check();
    }
  }
}

TEST_P(CudaKernel, MatchesFloat64InEveryVariant) {
  unsigned turn = 0;
  for (const std::int64_t width : {32, 64, 128}) {
    for (const auto [dropout, softcap] : {std::array{0.0F, 0.0F}, {0.2F, 0.0F}, {0.2F, 5.0F}}) {
      for (const Element type : {Element::BFloat16, Element::Float16}) {
        SCOPED_TRACE(testing::Message()
                     << "width " << width << ", dropout " << dropout << ", softcap " << softcap);
        Case c(++turn);
        c.p = {.heads = 2, .queries = 150, .keys = 270, .key_width = width, .value_width = width};
        c.draw_inputs();
        c.p.query_offset = 100;
        c.p.reach_back = 170;
        c.p.reach_ahead = 20;
        c.p.dropout = {dropout, turn};
        c.p.softcap = softcap;
        DeviceCase(c, type, GetParam()).check();
      }
    }
  }
}

TEST_P(CudaKernel, MatchesFloat64WhereOneBlockHoldsAllKeys) {
  unsigned turn = 0;
  for (const auto [width, keys] : {std::array{32, 64},
                                   {32, 128},
                                   {24, 200},
                                   {64, 57},
                                   {32, 256},
                                   {64, 100},
                                   {64, 256},
                                   {40, 129},
                                   {128, 64}}) {
    for (const float dropout : {0.0F, 0.2F}) {
      for (const Element type : {Element::BFloat16, Element::Float16}) {
        SCOPED_TRACE(testing::Message() << width << " x " << keys << ", dropout " << dropout);
        Case c(++turn);
        c.p = {.heads = 2, .queries = 150, .keys = keys, .key_width = width, .value_width = width};
        c.draw_inputs();
        c.p.query_offset = c.draw(-40, keys);  // so that some queries at either end see no key
        c.p.reach_back = c.one_in(2) ? 70 : kUnlimited;
        c.p.reach_ahead = c.one_in(3) ? kUnlimited : 0;
        c.p.dropout = {dropout, turn};
        DeviceCase(c, type, GetParam()).check();
      }
    }
  }
}

/// A bias in the type of q, whose rows are whole chunks, goes through shared memory. A window
/// starts some blocks' keys inside a chunk.
TEST_P(CudaKernel, MatchesFloat64WithABiasInChunks) {
  for (const unsigned seed : sampled_seeds(24)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Case c(seed);
    const std::int64_t width = 32 << seed % 3;
    c.p = {2, 2, c.draw(1, 2), c.draw(60, 150), 8 * c.draw(8, 25), width, width};
    c.draw_inputs();
    c.p.reach_ahead = c.one_in(2) ? 0 : kUnlimited;
    c.p.reach_back = c.one_in(3) ? 4 * c.draw(4, 12) : kUnlimited;
    c.bias_sizes = {c.draw(1, 2), c.draw(1, 2), c.one_in(4) ? 1 : c.p.queries, c.p.keys};
    const Element type = type_for(c.draw(0, 1));
    std::vector<std::uint16_t> bias(count(c.bias_sizes));
    std::ranges::generate(bias, [&] { return emulator::narrow(type, c.draw(-200, 200) / 64.0F); });
    c.p.bias = {bias.data(), type, broadcasting(c.bias_sizes)};
    DeviceCase(c, type, GetParam()).check();
  }
}

/// The forward pass keeps a stale maximum until a score is far above it.
TEST_P(CudaKernel, MatchesFloat64WhereScoresRiseOrFallAlongTheKeys) {
  unsigned turn = 0;
  for (const float step : {0.02F, 0.08F, 0.1F, 3.0F, -0.1F}) {
    std::vector<float> ramp(330);
    std::ranges::generate(ramp, [step, bias = 0.0F]() mutable { return bias += step; });
    for (const Element type : {Element::BFloat16, Element::Float16}) {
      SCOPED_TRACE(testing::Message() << "step " << step);
      Case c(++turn);
      c.p = {.queries = 40, .keys = std::ssize(ramp), .key_width = 16, .value_width = 16};
      c.draw_inputs();
      c.p.bias = {ramp.data(), Element::Float32, {.column = 1}};
      c.bias_sizes = {1, 1, 1, c.p.keys};
      DeviceCase(c, type, GetParam()).check();
    }
  }
}

/// Where one run of tokens fills several tiles, the kernel tests neither their rows nor their
/// scores.
TEST_P(CudaKernel, MatchesFloat64WhereLongRunsOfTokensEndOrHaveAHole) {
  constexpr std::int64_t kLength = 330;
  unsigned turn = 0;
  for (const Range odd_ones :
       {Range{0, 1}, {0, 129}, {64, 65}, {128, 256}, {200, 201}, {255, 330}}) {
    std::vector<std::uint8_t> real(kLength);
    std::vector<std::int64_t> segments(kLength);
    for (std::int64_t i = 0; i < kLength; ++i) {
      segments[i] = real[i] = odd_ones.has(i) ? 0 : 1;
    }
    for (const bool is_padded : {false, true}) {
      SCOPED_TRACE(testing::Message() << "from " << odd_ones.begin << ", padded " << is_padded);
      if (!is_sampled(++turn)) {
        continue;
      }
      Case c(turn);
      const std::int64_t width = turn % 3 == 0 ? 32 : 64;
      c.p = {.queries = kLength, .keys = kLength, .key_width = width, .value_width = width};
      c.draw_inputs();
      c.p.reach_ahead = c.one_in(2) ? 0 : kUnlimited;
      c.p.key_mask = is_padded ? real.data() : nullptr;
      c.p.segments = c.p.query_segments = is_padded ? nullptr : segments.data();
      DeviceCase(c, type_for(c.draw(0, 1)), GetParam()).check();
    }
  }
}

TEST_P(CudaKernel, MatchesFloat64WhereRangesSkipAndFillWholeTiles) {
  for (const unsigned seed : sampled_seeds(24)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Case c(seed);
    c.p = {.heads = 2,
           .queries = c.draw(130, 260),
           .keys = c.draw(260, 400),
           .key_width = 16,
           .value_width = 16};
    c.draw_inputs();
    c.draw_ranges();
    DeviceCase(c, type_for(seed), GetParam()).check();
  }
}

/// Offsets pass 2^31 elements within a tile, and 2^32 from one to the next. A GPU needs 17.5 GB.
TEST_P(CudaKernel, MatchesFloat64WithRowsFarApart) {
  Case c(0);
  c.p = {.heads = 2, .queries = 130, .keys = 130, .key_width = 64, .value_width = 64};
  c.draw_inputs();
  DeviceCase(c, Element::Float16, GetParam(), /*token_step=*/std::int64_t{1} << 26).check();
}

TEST_P(CudaKernel, MatchesFloat64ForRandomMixesOfOptions) {
  for (const unsigned seed : sampled_seeds(200)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Case c(seed);
    draw_everything(c);
    DeviceCase(c, type_for(seed), GetParam()).check();
  }
}

TEST_P(CudaKernel, MatchesFloat64AtTheCornersOfTheContract) {
  using Limits = std::numeric_limits<float>;
  const std::array<float, 4> bias_of_each_query{Limits::lowest(), Limits::max(), -INFINITY, 0};
  const std::array<float, 2> sinks{-INFINITY, 30};
  const std::vector<std::uint8_t> only_padding(70, 0);
  const std::vector<std::function<void(Problem&)>> corners{
      [&](Problem& p) { p.bias = {bias_of_each_query.data(), Element::Float32, {.row = 1}}; },
      [&](Problem& p) { p.sinks = sinks.data(); },
      [&](Problem& p) { p.key_mask = only_padding.data(); },
      [](Problem& p) { p.scale = 0; },
      [](Problem& p) { p.query_offset = std::int64_t{1} << 48; },
      [](Problem& p) { p.query_offset = -(std::int64_t{1} << 48); }};
  for (unsigned turn = 0; turn < 2 * corners.size(); ++turn) {
    SCOPED_TRACE(testing::Message() << "corner " << turn / 2);
    Case c(turn);
    c.p = {.heads = 2, .queries = 4, .keys = 70, .key_width = 16, .value_width = 16};
    c.draw_inputs();
    c.p.query_offset = 66;
    c.p.reach_ahead = 0;
    c.bias_sizes = {1, 1, 4, 1};
    corners[turn / 2](c.p);
    DeviceCase(c, type_for(turn), GetParam()).check();
  }
}

TEST_P(CudaKernel, RepeatsBitForBit) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    Case c(seed);
    draw_everything(c);
    const DeviceCase on_device(c, type_for(seed), GetParam());
    const Expected first = on_device.run();
    const Expected second = on_device.run();
    for (const auto result :
         {&Expected::out, &Expected::grad_q, &Expected::grad_k, &Expected::grad_v}) {
      EXPECT_TRUE(first.*result == second.*result) << "seed " << seed;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(For, CudaKernel, testing::ValuesIn(device::capabilities()),
                         testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CudaKernel);

}  // namespace
}  // namespace headwise::kernel::test
