#include "kernel/cpu/attention/sweep.h"

namespace headwise::kernel {

void Sweep::plan(const Panel& panel, const RangeTiles& ranges, Share share) {
  tiles_.clear();
  blocks_.clear();
  const Range keys = ranges.keys();
  for (std::int64_t index = share.first_from(keys.begin / kBlockKeys);
       index * kBlockKeys < keys.end; index = share.first_from(index + 1)) {
    const std::int64_t first = std::ssize(tiles_);
    for (std::int64_t row = 0; row < panel.size(); row += kTileRows) {
      add_visible(panel, ranges, nth_range(row / kTileRows, kTileRows, panel.size()),
                  nth_range(index, kBlockKeys, keys.end).within(keys));
    }
    if (std::ssize(tiles_) > first) {
      Block& block = blocks_.emplace_back(Block{tiles_[first], {first, std::ssize(tiles_)}});
      for (const Tile& tile : tiles_of(block)) {
        block.rows = block.rows.spanning(tile.rows);
        block.keys = block.keys.spanning(tile.keys);
        block.scores += tile.rows.size() * tile.keys.size();
      }
    }
  }
}

/// Where one half of the rows sees much less than the other, as on a causal diagonal, the halves
/// go separately.
void Sweep::add_visible(const Panel& panel, const RangeTiles& ranges, Range rows, Range keys) {
  const auto seen = [&](Range by, Range among) { return ranges.trim(by, panel.trim(by, among)); };
  const Tile tile{rows, seen(rows, keys)};
  if (tile.keys.empty()) {
    return;
  }
  if (rows.size() > kLeastTileRows) {
    const Range upper{rows.begin, rows.begin + round_up(rows.size() / 2, kLeastTileRows)};
    const Range lower{upper.end, rows.end};
    const std::int64_t needed =
        upper.size() * seen(upper, tile.keys).size() + lower.size() * seen(lower, tile.keys).size();
    if (16 * needed < 15 * rows.size() * tile.keys.size()) {
      add_visible(panel, ranges, upper, tile.keys);
      add_visible(panel, ranges, lower, tile.keys);
      return;
    }
  }
  if (!panel.problem().mask || panel.under_mask(tile) != Visibility::Hidden) {
    tiles_.push_back(tile);
  }
}

}  // namespace headwise::kernel
