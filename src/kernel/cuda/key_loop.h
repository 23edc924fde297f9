// The loop of both passes whose blocks keep queries.
#pragma once

#include "kernel/cuda/scores.h"

namespace headwise::kernel::cuda {

/// Calls `use(tile, k, v)` for each tile of keys and values that this warp's queries see any of.
/// They take four tiles of shared memory from `start` on. `fetch_kept()` starts the copies of the
/// block's own rows, and is not called if the block sees no key.
template <Variant kVariant, class FetchKept, class Use>
HEADWISE_DEVICE void for_each_key_tile(const Arguments& arguments,
                                       const Block<kVariant, Side::Queries>& block, int start,
                                       const FetchKept& fetch_kept, const Use& use) {
  using Streamed = Tile<kVariant.columns, kVariant.width>;
  const Problem& p = arguments.problem;
  const std::int64_t g = block.h / p.group_size();
  const auto k = [&](int stage) { return Streamed(start + stage * Streamed::kBytes); };
  const auto v = [&](int stage) { return k(2 + stage); };
  const auto fetch = [&](int stage, std::int64_t /*head*/, Range keys, bool is_whole) {
    k(stage).fetch(p.k, block.b, g, keys, p.key_width, block.real_keys(), is_whole);
    v(stage).fetch(p.v, block.b, g, keys, p.value_width, block.real_keys(), is_whole);
  };
  const auto use_if_seen = [&](int stage, std::int64_t /*head*/, Range keys, bool is_clear) {
    const ScoreTile<kVariant, Side::Queries> tile(arguments, block.b, block.h, block.warp_rows,
                                                  keys, is_clear);
    if (is_clear || !tile.is_wholly_hidden()) {
      use(tile, k(stage), v(stage));
    }
  };
  if (const Span keys = block.columns(); !keys.empty()) {
    fetch_kept();
    block.stream({block.h, block.h + 1}, keys, fetch, use_if_seen);
  }
}

}  // namespace headwise::kernel::cuda
