// A block's tile of a 16-bit bias in shared memory. It is copied beside the streamed tiles, so no
// warp waits for it. Any other bias is read from global memory, an element at a time.
#pragma once

#include <type_traits>

#include "kernel/cuda/block.h"

namespace headwise::kernel::cuda {

template <Variant kVariant, Side kSide>
class BiasTile {
  static constexpr bool kTransposed = kSide == Side::Keys;
  using Stored = Tile<kTransposed ? kVariant.columns : kVariant.block_rows(),
                      kTransposed ? kVariant.block_rows() : kVariant.columns, kVariant.warps>;

 public:
  static constexpr int kBytes = kVariant.takes_all() ? Stored::kBytes : 0;

  explicit HEADWISE_DEVICE BiasTile(int start) : stored_(start) {}

  /// Whether the bias's rows are whole chunks, from `first_key` on.
  static HEADWISE_DEVICE bool takes(const Problem& p, int first_key) {
    const Strides& steps = p.bias.strides;
    return kVariant.takes_all() && p.bias && p.bias.type == kVariant.type && steps.column == 1 &&
           reinterpret_cast<std::uintptr_t>(p.bias.data) % 16 == 0 &&
           (steps.batch | steps.head | steps.row | p.keys | first_key) % kChunk == 0;
  }

  /// As `Tile::fetch`. It gives null if the bias is not taken.
  HEADWISE_DEVICE Source fetch(const Problem& p, int b, int h, Tokens queries, Tokens keys) const {
    if constexpr (kVariant.takes_all()) {
      if (takes(p, keys.begin)) {
        const Input from_first_key{row_in(p.bias, 0, 0, 0) + keys.begin, p.bias.type,
                                   p.bias.strides};
        return stored_.fetch(from_first_key, b, h, queries, keys.size());
      }
    }
    return nullptr;
  }

  /// The same for the full tile that is streamed after the `last`, past the block's `rows`.
  HEADWISE_DEVICE Source fetch_next(const Problem& p, Source last, Tokens rows) const {
    if constexpr (kVariant.takes_all()) {
      if (last != nullptr) {
        return kTransposed ? stored_.fetch_next(p.bias, last, rows.size())
                           : stored_.fetch_beside(p.bias, last, rows.size());
      }
    }
    return nullptr;
  }

  /// Calls `body(r, c, bias)` for each of the lane's scores.
  template <class Body>
  HEADWISE_DEVICE void for_each(const Body& body) const {
    constexpr int kSquares = kVariant.warp_rows / 16;
    unrolled<kSquares>([&](int m) {
      unrolled<kVariant.columns / 16>([&](int n) {
        const int own = warp() * kSquares + m;
        const Fragment pairs = kTransposed ? stored_.template transposed_square<false>(n, own)
                                           : stored_.template square<false>(own, n);
        unrolled<8>([&](int i) {
          const auto bits = static_cast<std::uint16_t>(pairs[i / 2] >> i % 2 * 16);
          body(2 * m + i / 2 % 2, 4 * n + i / 4 * 2 + i % 2, widen<kVariant.type>(bits));
        });
      });
    });
  }

 private:
  Stored stored_;
};

}  // namespace headwise::kernel::cuda
