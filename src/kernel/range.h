#pragma once

#include <algorithm>
#include <cstdint>

namespace headwise::kernel {

/// The indices from `begin` up to, and without, `end`.
template <class Index>
struct Interval {
  Index begin = 0;
  Index end = 0;

  constexpr Index size() const { return std::max<Index>(end - begin, 0); }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool has(Index index) const { return index >= begin && index < end; }
  constexpr Interval within(Interval other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  constexpr Interval spanning(Interval other) const {
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};
using Range = Interval<std::int64_t>;

constexpr std::int64_t divide_up(std::int64_t n, std::int64_t step) {
  return (n + step - 1) / step;
}

constexpr std::int64_t round_up(std::int64_t n, std::int64_t step) {
  return divide_up(n, step) * step;
}

/// The `index`-th run of `length` indices, cut off at `total`.
constexpr Range nth_range(std::int64_t index, std::int64_t length, std::int64_t total) {
  return {index * length, std::min((index + 1) * length, total)};
}

/// The `index`-th of `parts` nearly equal runs of `total` indices.
constexpr Range nth_part(std::int64_t index, std::int64_t parts, std::int64_t total) {
  return {total * index / parts, total * (index + 1) / parts};
}

}  // namespace headwise::kernel
