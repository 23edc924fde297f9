// The arrays that the CUDA kernels move.
#pragma once

#include "kernel/array.h"

namespace headwise::kernel::cuda {

/// Rows are moved in chunks of this many elements. So each must be a whole number of chunks, with
/// adjacent columns, at an address that is a multiple of 16.
constexpr int kChunk = 8;

/// A 4-D array of 16-bit numbers that a kernel writes.
struct Rows {
  void* data = nullptr;
  Strides strides;
};

}  // namespace headwise::kernel::cuda
