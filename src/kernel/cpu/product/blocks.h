// The pieces that schedule.cpp cuts a product into, and blocks.cpp runs in SIMD.
#pragma once

#include "kernel/cpu/product/product.h"

namespace headwise::kernel {

/// The part of the depth that is summed in registers at a time.
constexpr std::int64_t kProductDepth = 256;

/// A thread that gets several blocks of one `call` with the same columns packs them only once.
void run_block(const MatrixProduct& product, std::int64_t call, Range rows, Range columns);

/// Adds the first `columns` floats of each of `rows`, which start `stride` apart, to `sums`.
void run_row_sums(const float* x, std::int64_t stride, Range rows, std::int64_t columns,
                  float* sums);

}  // namespace headwise::kernel
