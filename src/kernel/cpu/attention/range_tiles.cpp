#include "kernel/cpu/attention/range_tiles.h"

#include <bit>

namespace headwise::kernel {
namespace {

static_assert(kBlockKeys == 8 * sizeof(KeyBits));

/// The bits of `keys`, which is not empty, where bit 0 is the key `first`.
KeyBits bits_of(Range keys, std::int64_t first) {
  return ~KeyBits{} >> (kBlockKeys - keys.size()) << (keys.begin - first);
}

}  // namespace

/// Calls `visit` with what each of the row's ranges has of `keys`, if it has any.
template <class Visit>
void RangeTiles::for_each_range(std::int64_t row, Range keys, const Visit& visit) const {
  const Range* ranges = panel_.row_of(ranges_, row);
  for (std::int64_t r = 0; r < ranges_.count; ++r) {
    if (const Range range = ranges[r].within(keys); !range.empty()) {
      visit(range);
    }
  }
}

void RangeTiles::fill() {
  Range seen{kUnlimited, 0};
  for (std::int64_t row = 0; row < panel_.size(); ++row) {
    for_each_range(row, keys_, [&](Range range) { seen = seen.spanning(range); });
  }
  keys_ = seen.empty() ? Range{} : seen;
  cells_.resize(cell_index(0, round_up(keys_.end, kBlockKeys)));
  for (std::int64_t row = 0; row < panel_.size(); ++row) {
    for_each_range(row, keys_, [&](Range range) {
      for (std::int64_t first = range.begin / kBlockKeys * kBlockKeys; first < range.end;
           first += kBlockKeys) {
        const Range block = keys_.within({first, first + kBlockKeys});
        const Range part = range.within(block);
        Cell& cell = cells_[cell_index(row, first)];
        cell.seen |= bits_of(part, first);
        cell.full_rows += part.size() == block.size() && cell.full_rows == row % kLeastTileRows;
      }
    });
  }
}

std::int64_t RangeTiles::cell_index(std::int64_t row, std::int64_t key) const {
  const std::int64_t block = key / kBlockKeys - keys_.begin / kBlockKeys;
  return block * divide_up(panel_.size(), kLeastTileRows) + row / kLeastTileRows;
}

Range RangeTiles::seen_part(Range rows, Range keys) const {
  KeyBits seen = 0;
  for (std::int64_t row = rows.begin; row < rows.end; row += kLeastTileRows) {
    seen |= cells_[cell_index(row, keys.begin)].seen;
  }
  const std::int64_t first = keys.begin / kBlockKeys * kBlockKeys;
  seen &= bits_of(keys, first);
  return {first + std::countr_zero(seen), first + kBlockKeys - std::countl_zero(seen)};
}

bool RangeTiles::is_full(const Tile& tile) const {
  for (std::int64_t row = tile.rows.begin; row < tile.rows.end; row += kLeastTileRows) {
    const std::int64_t rows = std::min(kLeastTileRows, tile.rows.end - row);
    if (cells_[cell_index(row, tile.keys.begin)].full_rows < rows) {
      return false;
    }
  }
  return true;
}

KeyBits RangeTiles::seen_by(std::int64_t row, Range keys) const {
  KeyBits seen = 0;
  for_each_range(row, keys, [&](Range range) { seen |= bits_of(range, keys.begin); });
  return seen;
}

}  // namespace headwise::kernel
