#include "kernel/cpu/attention/sweep.h"

#include <array>
#include <utility>

namespace headwise::kernel {
namespace {

/// Starting a tile costs about as much as this many scores.
constexpr std::int64_t kScoresForATile = 128;

/// The first of `keys`, as far as the same `strips` see them, with the rows of those strips.
Tile slice_of(std::span<const Tile> strips, Range keys) {
  Tile slice{{kUnlimited, 0}, keys};
  for (const Tile& strip : strips) {
    if (strip.keys.within(keys).empty()) {
      continue;
    }
    const bool sees = strip.keys.begin <= keys.begin;
    slice.rows = sees ? slice.rows.spanning(strip.rows) : slice.rows;
    slice.keys.end = std::min(slice.keys.end, sees ? strip.keys.end : strip.keys.begin);
  }
  return slice;
}

}  // namespace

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
        block.scores += tile.size();
      }
    }
  }
}

/// Where some rows see other keys than the rest, as on a causal diagonal, the keys are cut into
/// slices, each with the rows that see it. Cutting the rows instead would leave the products
/// one vector wide, and a third slower.
void Sweep::add_visible(const Panel& panel, const RangeTiles& ranges, Range rows, Range keys) {
  const auto seen = [&](Range by, Range among) {
    among = ranges.trim(by, among);
    return among.empty() ? among : panel.trim(by, among);
  };
  keys = seen(rows, keys);
  if (keys.empty()) {
    return;
  }
  std::array<Tile, kTileRows / kLeastTileRows> strips{};
  for (std::int64_t i = 0, row = rows.begin; row < rows.end; ++i, row += kLeastTileRows) {
    const Range own = rows.within({row, row + kLeastTileRows});
    strips[i] = {own, seen(own, keys)};
  }
  Tile tile;
  for (std::int64_t key = keys.begin; key < keys.end;) {
    const Tile slice = slice_of(strips, {key, keys.end});
    key = slice.keys.end;
    if (slice.rows.empty()) {
      continue;
    }
    const Tile both = tile.spanning(slice);
    if (tile.size() > 0 && both.size() - tile.size() - slice.size() <= kScoresForATile) {
      tile = both;
    } else {
      add_unless_hidden(panel, std::exchange(tile, slice));
    }
  }
  add_unless_hidden(panel, tile);
}

void Sweep::add_unless_hidden(const Panel& panel, const Tile& tile) {
  if (tile.size() > 0 && (!panel.problem().mask || panel.under_mask(tile) != Visibility::Hidden)) {
    tiles_.push_back(tile);
  }
}

}  // namespace headwise::kernel
