// Asking for memory before it is needed.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace headwise::kernel {

constexpr std::int64_t kCacheLine = 64;

enum class Fetch : std::uint8_t {
  ToRead,
  /// Takes the line from other cores too, which fetch it along with the heads beside it.
  ToWrite,
  /// Only into the L2 cache. On a Zen 4, that reads long runs of memory up to twice as fast.
  ToStream,
};

template <Fetch kHow>
[[gnu::always_inline]] inline void prefetch(const void* first, std::int64_t bytes = 1) {
  for (std::int64_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(first) + offset, /*rw=*/kHow == Fetch::ToWrite,
                       /*locality=*/kHow == Fetch::ToStream ? 2 : 3);
  }
}

/// Cache lines at equal distances. Any address may be asked for, so these are just numbers.
struct Lines {
  std::intptr_t first = 0;
  std::intptr_t stride = 0;
  std::int64_t count = 0;
};

/// Memory that a product asks for as it runs, a line at a time. A burst would stall the core just
/// as reading the lines does.
struct Prefetches {
  /// What one register tile asks for.
  struct Turn {
    std::intptr_t first;
    std::intptr_t stride;
    std::int64_t shift;

    /// It asks for a line again rather than branch, which would make g++ keep the tile's sums in
    /// memory.
    [[gnu::always_inline]] void ask(std::int64_t step) const {
      prefetch<Fetch::ToStream>(std::bit_cast<const void*>(first + (step >> shift) * stride));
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
