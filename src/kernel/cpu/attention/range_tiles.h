// What `key_ranges` leaves of a panel's tiles. One pass over the ranges fills a table, so that a
// hidden tile costs a look at the table, and not one at each of its rows.
#pragma once

#include <array>
#include <vector>

#include "kernel/cpu/attention/panel.h"

namespace headwise::kernel {

/// A bit for each key of a block.
using KeyBits = std::uint64_t;

class RangeTiles {
 public:
  static constexpr int kWordKeys = 32;
  /// [key / kWordKeys][row], so that a vector holds a word of each of its rows.
  using RowBits = std::array<std::array<std::uint32_t, kLeastTileRows>, kBlockKeys / kWordKeys>;

  /// For the panel's rows against `keys`. Without `key_ranges`, it hides nothing.
  RangeTiles(const Panel& panel, Range keys)
      : panel_(panel), ranges_(panel.problem().key_ranges), keys_(keys) {
    if (ranges_) {
      fill();
    }
  }

  /// From the first to the last key that a row of the panel sees.
  Range keys() const { return keys_; }
  /// `keys`, of one block, without those at either end that all of `rows` are kept from.
  Range trim(Range rows, Range keys) const {
    return ranges_ && !keys.empty() ? seen_part(rows, keys) : keys;
  }
  /// Those of `keys`, of one block, that a row in the same cell as `row` may be kept from.
  KeyBits in_doubt(std::int64_t row, Range keys) const;
  /// What each row of the cell that has `row` and `key` sees.
  const RowBits& rows_of_cell(std::int64_t row, std::int64_t key) const;

 private:
  /// kLeastTileRows rows against a block of keys.
  struct Cell {
    KeyBits seen_by_any = 0;
    KeyBits seen_by_all = 0;  // or fewer
  };

  struct CellRows {
    std::int64_t cell = -1;
    RowBits words;
  };

  template <class Visit>
  void for_each_union(const Visit& visit) const;
  void fill();
  std::int64_t cell_index(std::int64_t row, std::int64_t key) const;
  Range seen_part(Range rows, Range keys) const;

  const Panel& panel_;
  const KeyRanges& ranges_;
  Range keys_;
  std::vector<Cell> cells_;
  /// Neighbouring tiles may cut through the same cells.
  mutable std::array<CellRows, kTileRows / kLeastTileRows> recent_;
};

}  // namespace headwise::kernel
