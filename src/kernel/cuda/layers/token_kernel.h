// What the layers' kernels do alike: a warp takes one token's row at a time.
#pragma once

#include "kernel/cuda/chunk.h"
#include "kernel/cuda/layers/layers.h"
#include "kernel/range.h"

namespace headwise::kernel::cuda {

struct TokenKernel {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksAtOnce = 3;
  static constexpr int kSharedBytes = 0;

  template <class Body>
  static HEADWISE_DEVICE void for_each_row(const TokenRows& tokens, const Body& body) {
    const Range rows = nth_range(block_index(), TokenRows::kInBlock, tokens.rows);
#pragma unroll 1
    for (std::int64_t row = rows.begin + warp(); row < rows.end; row += kWarps) {
      body(row);
    }
  }
};

}  // namespace headwise::kernel::cuda
