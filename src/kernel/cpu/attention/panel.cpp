#include "kernel/cpu/attention/panel.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace headwise::kernel {
namespace {

/// `keys` without the hidden ones at either end.
template <class Predicate>
Range strip(Range keys, Predicate hidden) {
  while (!keys.empty() && hidden(keys.begin)) {
    ++keys.begin;
  }
  while (!keys.empty() && hidden(keys.end - 1)) {
    --keys.end;
  }
  return keys;
}

/// Classifies up to a block of bools.
Visibility classify(const std::uint8_t* flags, std::int64_t stride, std::int64_t count) {
  static constexpr std::array<std::uint8_t, kBlockKeys> kAllFalse{};
  std::array<std::uint8_t, kBlockKeys> gathered;
  if (stride != 1) {
    for (std::int64_t j = 0; j < count; ++j) {
      gathered[j] = flags[j * stride];
    }
    flags = gathered.data();
  }
  if (std::memchr(flags, 0, count) == nullptr) {
    return Visibility::Full;
  }
  return std::memcmp(flags, kAllFalse.data(), count) == 0 ? Visibility::Hidden
                                                          : Visibility::Partial;
}

/// The lowest and the highest of the `segments` of `tokens`.
std::pair<std::int64_t, std::int64_t> segment_ids(const std::int64_t* segments, Range tokens) {
  std::int64_t lowest = segments[tokens.begin];
  std::int64_t highest = lowest;
  for (std::int64_t token = tokens.begin + 1; token < tokens.end; ++token) {
    lowest = std::min(lowest, segments[token]);
    highest = std::max(highest, segments[token]);
  }
  return {lowest, highest};
}

}  // namespace

bool Panel::has_padding(Range keys) const {
  return problem_.key_mask != nullptr &&
         std::memchr(problem_.key_mask + batch_ * problem_.keys + keys.begin, 0, keys.size()) !=
             nullptr;
}

Range Panel::trim(Range rows, Range keys) const {
  keys = keys.within(reach_of(rows));
  if (problem_.segments != nullptr && !keys.empty()) {
    const auto ids = segment_ids(query_segments(), queries(rows));
    keys = strip(keys, [&](std::int64_t key) {
      return key_segments()[key] < ids.first || key_segments()[key] > ids.second;
    });
  }
  return strip(keys, [&](std::int64_t key) { return is_padding(key); });
}

bool Panel::in_one_segment(const Tile& tile) const {
  const auto ids = segment_ids(query_segments(), queries(tile.rows));
  return ids.first == ids.second && ids == segment_ids(key_segments(), tile.keys);
}

Visibility Panel::under_mask(const Tile& tile) const {
  const auto of_row = [&](std::int64_t row) {
    const void* flags = row_of(problem_.mask, row, tile.keys.begin);
    return classify(static_cast<const std::uint8_t*>(flags), problem_.mask.strides.column,
                    tile.keys.size());
  };
  const Visibility first = of_row(tile.rows.begin);
  for (std::int64_t row = tile.rows.begin + 1; row < tile.rows.end; ++row) {
    if (first == Visibility::Partial || of_row(row) != first) {
      return Visibility::Partial;
    }
  }
  return first;
}

}  // namespace headwise::kernel
