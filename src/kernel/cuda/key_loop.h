// The loop of both passes whose blocks keep queries.
#pragma once

#include "kernel/cuda/scores.h"

namespace headwise::kernel::cuda {

template <Variant kVariant>
constexpr int kKeyLoopBytes =
    4 * Pass<kVariant>::Streamed::kBytes + 2 * BiasTile<kVariant, Side::Queries>::kBytes;

/// Calls `use(tile, k, v)` for each tile of keys and values that the rows in step see any of. They
/// take `kKeyLoopBytes` of shared memory from `start` on. It also waits for any earlier copies.
template <Variant kVariant, class Use>
HEADWISE_DEVICE void for_each_key_tile(const Arguments& arguments,
                                       const Block<kVariant, Side::Queries>& block, int start,
                                       const Use& use) {
  using Streamed = Pass<kVariant>::Streamed;
  const Problem& p = arguments.problem;
  const int g = block.h / static_cast<int>(p.group_size());
  const auto k = [&](int stage) { return Streamed(start + stage * Streamed::kBytes); };
  const auto v = [&](int stage) { return k(2 + stage); };
  using Bias = BiasTile<kVariant, Side::Queries>;
  const auto bias = [&](int stage) {
    return Bias(start + 4 * Streamed::kBytes + stage * Bias::kBytes);
  };
  Source of_k = nullptr;
  Source of_v = nullptr;
  Source of_bias = nullptr;
  const auto fetch = [&](int stage, Tokens keys) {
    of_k = k(stage).fetch(p.k, block.b, g, keys, p.key_width, block.real_keys());
    of_v = v(stage).fetch(p.v, block.b, g, keys, p.value_width, block.real_keys());
    of_bias = bias(stage).fetch(p, block.b, block.h, block.rows, keys);
  };
  const auto fetch_next = [&](int stage) {
    of_k = k(stage).fetch_next(p.k, of_k, p.key_width);
    of_v = v(stage).fetch_next(p.v, of_v, p.value_width);
    of_bias = bias(stage).fetch_next(p, of_bias, block.rows);
  };
  const auto use_if_seen = [&](int stage, Tokens keys, bool is_clear) {
    const ScoreTile<kVariant, Side::Queries> tile(arguments, block.b, block.h, block.warp_rows,
                                                  keys, is_clear, bias(stage));
    if (is_clear || !tile.is_wholly_hidden()) {
      use(tile, k(stage), v(stage));
    }
  };
  block.stream(block.h, block.columns(), fetch, fetch_next, use_if_seen);
}

}  // namespace headwise::kernel::cuda
