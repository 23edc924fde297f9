#include "kernel/cpu/attention/range_tiles.h"

#include <array>
#include <bit>
#include <span>

namespace headwise::kernel {
namespace {

static_assert(kBlockKeys == 8 * sizeof(KeyBits));

std::int64_t first_of_block(std::int64_t key) { return key / kBlockKeys * kBlockKeys; }

/// The bits of those of `keys` that lie in the block from `first` on.
KeyBits bits_of(Range keys, std::int64_t first) {
  keys = keys.within({first, first + kBlockKeys});
  return keys.empty() ? 0 : ~KeyBits{} >> (kBlockKeys - keys.size()) << (keys.begin - first);
}

}  // namespace

/// Calls `visit(a cell's first row, keys that any of its rows sees, those that all do)` until all
/// ranges are covered. The rows' r-th ranges usually overlap, and then they go as one.
template <class Visit>
void RangeTiles::for_each_union(const Visit& visit) const {
  for (std::int64_t first = 0; first < panel_.size(); first += kLeastTileRows) {
    const std::int64_t count = std::min(kLeastTileRows, panel_.size() - first);
    std::array<const Range*, kLeastTileRows> rows;
    for (std::int64_t i = 0; i < count; ++i) {
      rows[i] = panel_.row_of(ranges_, first + i);
    }
    for (std::int64_t r = 0; r < ranges_.count; ++r) {
      Range any = rows[0][r];
      Range all = any;
      for (std::int64_t i = 1; i < count; ++i) {
        any = any.spanning(rows[i][r]);
        all = all.within(rows[i][r]);
      }
      const std::int64_t parts = all.empty() && !any.empty() ? count : 1;
      for (std::int64_t i = 0; i < parts; ++i) {
        if (const Range seen = keys_.within(parts == 1 ? any : rows[i][r]); !seen.empty()) {
          visit(first, seen, all);
        }
      }
    }
  }
}

void RangeTiles::fill() {
  Range span{kUnlimited, 0};
  for_each_union(
      [&](std::int64_t /*row*/, Range any, Range /*all*/) { span = span.spanning(any); });
  keys_ = span.empty() ? Range{} : span;
  cells_.resize(cell_index(0, round_up(keys_.end, kBlockKeys)));
  for_each_union([&](std::int64_t row, Range any, Range all) {
    for (std::int64_t first = first_of_block(any.begin); first < any.end; first += kBlockKeys) {
      Cell& cell = cells_[cell_index(row, first)];
      cell.seen_by_any |= bits_of(any, first);
      cell.seen_by_all |= bits_of(all, first);
    }
  });
}

std::int64_t RangeTiles::cell_index(std::int64_t row, std::int64_t key) const {
  const std::int64_t block = key / kBlockKeys - keys_.begin / kBlockKeys;
  return block * divide_up(panel_.size(), kLeastTileRows) + row / kLeastTileRows;
}

Range RangeTiles::seen_part(Range rows, Range keys) const {
  KeyBits seen = 0;
  for (std::int64_t row = rows.begin; row < rows.end; row += kLeastTileRows) {
    seen |= cells_[cell_index(row, keys.begin)].seen_by_any;
  }
  const std::int64_t first = first_of_block(keys.begin);
  seen &= bits_of(keys, first);
  return {first + std::countr_zero(seen), first + kBlockKeys - std::countl_zero(seen)};
}

KeyBits RangeTiles::in_doubt(std::int64_t row, Range keys) const {
  const KeyBits doubtful = ranges_ ? ~cells_[cell_index(row, keys.begin)].seen_by_all : 0;
  return doubtful & bits_of(keys, first_of_block(keys.begin));
}

const RangeTiles::RowBits& RangeTiles::rows_of_cell(std::int64_t row, std::int64_t key) const {
  auto& [cell, words] = recent_[row % kTileRows / kLeastTileRows];
  if (const std::int64_t wanted = cell_index(row, key); cell != wanted) {
    cell = wanted;
    const Range rows = nth_range(row / kLeastTileRows, kLeastTileRows, panel_.size());
    words = {};
    for (std::int64_t i = 0; i < rows.size(); ++i) {
      KeyBits seen = 0;
      for (const Range& keys : std::span(panel_.row_of(ranges_, rows.begin + i), ranges_.count)) {
        seen |= bits_of(keys, first_of_block(key));
      }
      words[0][i] = static_cast<std::uint32_t>(seen);
      words[1][i] = static_cast<std::uint32_t>(seen >> kWordKeys);
    }
  }
  return words;
}

}  // namespace headwise::kernel
