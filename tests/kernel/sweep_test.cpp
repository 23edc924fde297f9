// What the CPU kernel plans to compute and to fetch, which no result would show.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <set>

#include "kernel/cpu/attention/lookahead.h"

namespace headwise::kernel::test {
namespace {

constexpr std::int64_t kTokens = 1024;

TEST(Sweep, TakesEachVisibleScoreOnceAndLittleElse) {
  for (const std::int64_t width : {128, 129, 150, 300}) {
    std::vector<Range> bands(kTokens);
    for (std::int64_t query = 0; query < kTokens; ++query) {
      bands[query] = {query + 7, query + 7 + width};
    }
    const Problem problem{
        .queries = kTokens, .keys = 2 * kTokens, .key_ranges = {bands.data(), {.row = 1}, 1}};
    const Panel panel(problem, 0, 0, {0, kTokens});
    Sweep sweep;
    sweep.plan(panel, RangeTiles(panel, {0, problem.keys}));
    std::int64_t planned = 0;
    std::vector<std::int64_t> visible(kTokens);
    for (const Block& block : sweep.blocks()) {
      planned += block.scores;
      for (const Tile& tile : sweep.tiles_of(block)) {
        for (std::int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
          visible[row] += tile.keys.within(bands[row]).size();
        }
      }
    }
    EXPECT_EQ(visible, std::vector(kTokens, width));
    EXPECT_LT(planned, kTokens * (width + 2 * kLeastTileRows)) << width;
  }
}

TEST(Sweep, CutsACausalDiagonalIntoSlicesOfItsKeys) {
  const Problem problem{.queries = kTileRows, .keys = kBlockKeys, .reach_ahead = 0};
  const Panel panel(problem, 0, 0, {0, kTileRows});
  Sweep sweep;
  sweep.plan(panel, RangeTiles(panel, {0, problem.keys}));
  using Edges = std::vector<std::array<std::int64_t, 4>>;
  Edges edges;
  for (const auto& [rows, keys] : sweep.tiles_of(sweep.blocks().at(0))) {
    edges.push_back({keys.begin, keys.end, rows.begin, rows.end});
  }
  EXPECT_EQ(edges, Edges({{0, 16, 0, 64}, {16, 32, 16, 64}, {32, 48, 32, 64}, {48, 64, 48, 64}}));
}

TEST(Lookahead, AsksOnceForEachLineOfTheLaterBlocksTheOutputAndTheNextHead) {
  constexpr std::int64_t kWidth = 32;
  struct alignas(kCacheLine) Array {
    float numbers[kTokens][2][kWidth];
  };
  std::vector<Array> arrays(4);  // Q, K, V and the output
  const Strides strides{.head = kWidth, .row = 2 * kWidth, .column = 1};
  const auto input = [&](int i) { return Input{&arrays[i], Element::Float32, strides}; };
  const Problem problem{1, 2, 2, kTokens, kTokens, kWidth, kWidth, input(0), input(1), input(2)};

  std::multiset<const void*> expected;
  const auto expect = [&](int array, int head, Range tokens) {
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
      const float* row = arrays[array].numbers[token][head];
      expected.insert({row, row + kWidth / 2});
    }
  };
  const Range rows{0, 100};
  expect(3, 0, rows);
  expect(0, 1, rows);
  for (const int array : {1, 2}) {
    expect(array, 0, {kBlockKeys, kTokens});
    expect(array, 1, {0, kBlockKeys});
  }

  const Panel panel(problem, 0, 0, rows);
  const Panel next(problem, 0, 1, rows);
  Sweep sweep;
  sweep.plan(panel, RangeTiles(panel, {0, kTokens}));
  Lookahead lookahead;
  lookahead.start_forward(sweep, panel, next, {arrays[3].numbers[0][0], strides});
  std::multiset<const void*> asked;
  for (const Block& block : sweep.blocks()) {
    lookahead.start_block(block, /*multiply_adds=*/384);
    while (!lookahead.prefetches().waiting.empty()) {
      asked.insert(std::bit_cast<const void*>(lookahead.prefetches().take(1).first));
    }
  }
  EXPECT_EQ(asked, expected);
}

}  // namespace
}  // namespace headwise::kernel::test
