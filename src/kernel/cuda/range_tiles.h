// What `key_ranges` leaves of each square of queries and keys. A launch of its own notes that
// first, so that a block of keys finds its queries without reading all their ranges.
#pragma once

#include "kernel/cuda/attention.h"
#include "kernel/cuda/warp.h"

namespace headwise::kernel::cuda {

/// A block takes one row of squares, and each thread a square. Each `Family` of GPUs has its own
/// copy.
template <class Family>
struct MarkRangeTiles {
  static constexpr int kThreads = 4 * kLanes;
  static constexpr int kBlocksAtOnce = 4;
  static constexpr int kSharedBytes = 0;

  struct Blocks {
    static std::int64_t count(const Problem& p) { return RangeTiles(p).rows(); }
  };

  static HEADWISE_DEVICE void run(const Arguments& arguments) {
    const Problem& p = arguments.problem;
    const RangeTiles tiles(p);
    const std::int64_t row = block_index() % tiles.of_queries;
    const std::int64_t h = block_index() / tiles.of_queries % tiles.heads;
    const std::int64_t b = block_index() / tiles.of_queries / tiles.heads;
    const Range queries = nth_range(row, RangeTiles::kSide, p.queries);
    for (std::int64_t column = thread_index(); column < tiles.of_keys; column += kThreads) {
      const Range keys = nth_range(column, RangeTiles::kSide, p.keys);
      store_global(arguments.range_tiles + tiles.index(b, h, row, column),
                   visibility(p.key_ranges, b, h, queries, keys));
    }
  }

 private:
  static HEADWISE_DEVICE Visibility visibility(const KeyRanges& ranges, std::int64_t b,
                                               std::int64_t h, Range queries, Range keys) {
    bool any_sees_some = false;
    bool each_sees_all = true;
    for (std::int64_t i = queries.begin; i < queries.end; ++i) {
      bool sees_all = false;
      for (std::int64_t r = 0; r < ranges.count; ++r) {
        const Range range = load_global(ranges.at(b, h, i, r));
        any_sees_some |= !range.within(keys).empty();
        sees_all |= range.begin <= keys.begin && range.end >= keys.end;
      }
      each_sees_all &= sees_all;
    }
    if (each_sees_all) {
      return Visibility::Full;
    }
    return any_sees_some ? Visibility::Partial : Visibility::Hidden;
  }
};

}  // namespace headwise::kernel::cuda
