#pragma once

namespace headwise::kernel::cuda {

/// A matrix in shared memory, as a group of warps multiplies it. Its rows have `row_bytes`, 64 or
/// 128, with their chunks in the order of tile.h.
struct SharedMatrix {
  int tile;    // the offset of its tile, which is a multiple of 8 rows
  int within;  // of its first element, from there
  int row_bytes;
  int step;  // from each eight rows to the next
};

}  // namespace headwise::kernel::cuda
