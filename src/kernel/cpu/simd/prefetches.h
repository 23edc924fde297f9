// Memory that a product asks for as it runs, a line at a time. A burst would stall the core just as
// reading the lines does.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace headwise::kernel {

constexpr std::int64_t kCacheLine = 64;

/// Into the L2 cache. On a Zen 4, that reads memory up to twice as fast as into the L1.
[[gnu::always_inline]] inline void prefetch_line(const void* line) {
  __builtin_prefetch(line, /*rw=*/0, /*locality=*/2);
}

/// Cache lines at equal distances. Any address may be asked for, so these are just numbers.
struct Lines {
  std::intptr_t first = 0;
  std::intptr_t stride = 0;
  std::int64_t count = 0;
};

struct Prefetches {
  /// What one register tile asks for.
  struct Turn {
    std::intptr_t first;
    std::intptr_t stride;
    std::int64_t shift;

    /// It asks for a line again rather than branch, which would make g++ keep the tile's sums in
    /// memory.
    [[gnu::always_inline]] void ask(std::int64_t step) const {
      prefetch_line(std::bit_cast<const void*>(first + (step >> shift) * stride));
    }
  };

  std::vector<Lines> waiting;  // the last go first
  std::int64_t shift = 0;      // a new line is due every 2^shift steps

  Turn take(std::int64_t steps) {
    if (waiting.empty()) {
      return {std::bit_cast<std::intptr_t>(this), 0, 0};
    }
    Lines& lines = waiting.back();
    const Turn turn{lines.first, lines.stride, shift};
    const std::int64_t taken = ((steps - 1) >> shift) + 1;
    lines.first += taken * lines.stride;
    lines.count -= taken;
    if (lines.count <= 0) {
      waiting.pop_back();
    }
    return turn;
  }
};

struct NoPrefetches {
  NoPrefetches take(std::int64_t /*steps*/) const { return *this; }
  void ask(std::int64_t /*step*/) const {}
};

}  // namespace headwise::kernel
