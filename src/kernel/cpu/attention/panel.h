// The units of work, and which keys each of them can see.
//
// The queries of all heads that share a key/value head form one list of rows, query by query.
// A panel is a run of those rows that stays in the L2 cache while blocks of keys stream past
// it. A tile is part of a panel against part of a block; its scores stay in the L1 cache.
#pragma once

#include <cstdint>

#include "kernel/problem.h"
#include "kernel/range.h"

namespace headwise::kernel {

/// A multiple of every vector length. 64 x 64 scores fill half of a 32 KiB L1 cache.
constexpr std::int64_t kTileRows = 64;
constexpr std::int64_t kBlockKeys = 64;
/// A tile starts at a multiple of this. Narrower ones run the products too slowly to be worth the
/// work that they save.
constexpr std::int64_t kLeastTileRows = 16;
constexpr std::int64_t kFewQueryRows = 16;

/// Whether reading K and V, and widening any 16 bits, takes longer than the arithmetic.
constexpr bool has_few_rows(const Problem& problem) {
  return problem.group_rows() <= 2 * kFewQueryRows / size_of(problem.k.type) && !problem.dropout;
}

struct Tile {
  Range rows;  // counted from the panel's first row
  Range keys;

  std::int64_t size() const { return rows.size() * keys.size(); }
  Tile spanning(const Tile& other) const {
    return {rows.spanning(other.rows), keys.spanning(other.keys)};
  }
};

/// One of `parts` shares of a list. Dealing back and forth (0, 1, 1, 0, 0, 1, ...) keeps the
/// shares equal when the cost rises along the list, as it does under a causal mask.
struct Share {
  std::int64_t part = 0;
  std::int64_t parts = 1;

  bool owns(std::int64_t index) const {
    const std::int64_t turn = index % (2 * parts);
    return turn == part || turn == 2 * parts - 1 - part;
  }
  std::int64_t first_from(std::int64_t index) const {
    while (!owns(index)) {
      ++index;
    }
    return index;
  }
};

class Panel {
 public:
  Panel(const Problem& problem, std::int64_t batch, std::int64_t kv_head, Range rows)
      : problem_(problem),
        batch_(batch),
        kv_head_(kv_head),
        group_(problem.group_size()),
        rows_(rows) {}

  /// `index` counts the key/value heads through the batch, and round again.
  static Panel of_head(const Problem& problem, std::int64_t index, Range rows) {
    return {problem, index / problem.kv_heads % problem.batch, index % problem.kv_heads, rows};
  }

  const Problem& problem() const { return problem_; }
  std::int64_t batch() const { return batch_; }
  std::int64_t kv_head() const { return kv_head_; }
  std::int64_t size() const { return rows_.size(); }
  Range rows() const { return {0, size()}; }

  std::int64_t query(std::int64_t row) const {
    return group_ == 1 ? rows_.begin + row : (rows_.begin + row) / group_;
  }
  std::int64_t head(std::int64_t row) const {
    return group_ == 1 ? kv_head_ : kv_head_ * group_ + (rows_.begin + row) % group_;
  }
  std::int64_t position(std::int64_t row) const { return query(row) + problem_.query_offset; }
  std::int64_t row_index(std::int64_t row) const {
    return problem_.row_index(batch_, head(row), query(row));
  }
  /// Where `row` starts in a [B,H,L,*] array.
  template <class Array>
  auto row_of(const Array& array, std::int64_t row, std::int64_t column = 0) const {
    return array.at(batch_, head(row), query(row), column);
  }

  bool is_padding(std::int64_t key) const {
    return problem_.key_mask != nullptr && problem_.key_mask[batch_ * problem_.keys + key] == 0;
  }
  bool has_padding(Range keys) const;
  const std::int64_t* key_segments() const { return problem_.segments + batch_ * problem_.keys; }
  const std::int64_t* query_segments() const {
    return problem_.query_segments + batch_ * problem_.queries;
  }

  /// The keys that `causal` and `window` leave to any of `rows`.
  Range reach_of(Range rows) const {
    return Range{0, problem_.keys}.within({position(rows.begin) - problem_.reach_back,
                                           position(rows.end - 1) + problem_.reach_ahead + 1});
  }
  /// `keys` without those at either end that `causal`, `window`, `key_mask` or `segments`
  /// hide from all of `rows`.
  Range trim(Range rows, Range keys) const;
  /// Whether `causal` and `window` hide nothing of the tile.
  bool is_inside_band(const Tile& tile) const {
    return tile.keys.begin >= position(tile.rows.end - 1) - problem_.reach_back &&
           tile.keys.end <= position(tile.rows.begin) + problem_.reach_ahead + 1;
  }
  bool in_one_segment(const Tile& tile) const;
  /// What `mask` alone leaves of the tile.
  Visibility under_mask(const Tile& tile) const;

 private:
  Range queries(Range rows) const { return {query(rows.begin), query(rows.end - 1) + 1}; }

  const Problem& problem_;
  std::int64_t batch_;
  std::int64_t kv_head_;
  std::int64_t group_;
  Range rows_;
};

}  // namespace headwise::kernel
