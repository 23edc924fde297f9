// The matrix products of a warp's rows with tiles in shared memory. In a variant with `in_groups`
// they only start, and `wait_for` must come before any use of their sums.
#pragma once

#include "kernel/cuda/block.h"

namespace headwise::kernel::cuda {

/// Keeps the compiler from moving any use of `sums` across this call.
template <class Matrix>
HEADWISE_DEVICE void pin(Matrix& sums) {
  Matrix::for_each([&](int r, int c) { sums.at[r][c] = opaque(sums.at[r][c]); });
}

/// Waits for all products but the last `kRunning`, and so for those that have these `sums`.
template <Variant kVariant, int kRunning = 0, class... Matrices>
HEADWISE_DEVICE void wait_for(Matrices&... sums) {
  if constexpr (kVariant.in_groups) {
    wait_for_products<kRunning>();
    (pin(sums), ...);
  }
}

/// product = A B^T, where A is this warp's rows of `a`, and `product` holds zeros.
template <Variant kVariant>
HEADWISE_DEVICE void multiply_by_transpose(typename Pass<kVariant>::Scores& product,
                                           const typename Pass<kVariant>::Kept& a,
                                           const typename Pass<kVariant>::Streamed& b) {
  constexpr Element kType = kVariant.type;
  constexpr int kSquares = kVariant.warp_rows / 16;
  if constexpr (kVariant.in_groups) {
    constexpr int kAtOnce = std::min(kVariant.columns, 64);
    begin_products();
    unrolled<kVariant.width / 16>([&](int depth) {
      unrolled<kVariant.columns / kAtOnce>([&](int n) {
        // A group's rows must be evenly spaced, so two products take every other eight.
        unrolled<kSquares>([&](int m) {
          float* upper = &product.at[m][n * kAtOnce / 4];
          float* lower = &product.at[m + kSquares][n * kAtOnce / 4];
          const SharedMatrix left = a.from(8 * m, 16 * depth, 8 * kSquares);
          const SharedMatrix right = b.from(n * kAtOnce, 16 * depth);
          depth == 0
              ? start_product_with_transpose<kType, kAtOnce, false>(upper, lower, left, right)
              : start_product_with_transpose<kType, kAtOnce, true>(upper, lower, left, right);
        });
      });
    });
    end_products();
  } else {
    const int first = warp() * kSquares;
    unrolled<kVariant.width / 16>([&](int depth) {
      Fragment left[kSquares];
      unrolled<kSquares>([&](int m) { left[m] = a.template square<false>(first + m, depth); });
      unrolled<kVariant.columns / 16>([&](int n) {
        const Fragment right = b.template transposed_square<true>(n, depth);
        unrolled<kSquares>(
            [&](int m) { product.template add_product<kType>(m, n, left[m], right); });
      });
    });
  }
}

/// sums += A B.
template <Variant kVariant>
HEADWISE_DEVICE void add_product(typename Pass<kVariant>::Sums& sums,
                                 const typename Pass<kVariant>::Scores& a,
                                 const typename Pass<kVariant>::Streamed& b) {
  constexpr Element kType = kVariant.type;
  constexpr int kSquares = kVariant.warp_rows / 16;
  constexpr int kDepth = kVariant.columns / 16;
  if constexpr (kVariant.in_groups) {
    constexpr int kAtOnce = std::min(kVariant.width, 64);
    Fragment left[kDepth][kSquares];
    unrolled<kDepth>([&](int depth) {
      unrolled<kSquares>([&](int m) {
        left[depth][m] = a.template square<kType>(m, depth);
        unrolled<4>([&](int i) { left[depth][m][i] = opaque(left[depth][m][i]); });
      });
    });
    pin(sums);
    begin_products();
    unrolled<kDepth>([&](int depth) {
      unrolled<kVariant.width / kAtOnce>([&](int n) {
        unrolled<kSquares>([&](int m) {
          start_product<kType, kAtOnce>(&sums.at[2 * m][n * kAtOnce / 4],
                                        &sums.at[2 * m + 1][n * kAtOnce / 4], left[depth][m],
                                        b.from(16 * depth, n * kAtOnce));
        });
      });
    });
    end_products();
  } else {
    unrolled<kDepth>([&](int depth) {
      Fragment left[kSquares];
      unrolled<kSquares>([&](int m) { left[m] = a.template square<kType>(m, depth); });
      unrolled<kVariant.width / 16>([&](int n) {
        const Fragment right = b.template square<true>(depth, n);
        unrolled<kSquares>([&](int m) { sums.template add_product<kType>(m, n, left[m], right); });
      });
    });
  }
}

/// `kSquares` squares of A^T B, from `(m, first)` on. It is finished when this returns.
template <Element kType, int kSquares, int kDepth, int kRows, int kWidth, int kWarps>
HEADWISE_DEVICE WarpMatrix<16, 16 * kSquares> product_of_transpose(
    const Tile<kDepth, kRows, kWarps>& a, const Tile<kDepth, kWidth, kWarps>& b, int m, int first) {
  WarpMatrix<16, 16 * kSquares> product;
  unrolled<kDepth / 16>([&](int depth) {
    const Fragment left = a.template transposed_square<false>(depth, m);
    unrolled<kSquares>([&](int n) {
      product.template add_product<kType>(0, n, left, b.template square<true>(depth, first + n));
    });
  });
  return product;
}

}  // namespace headwise::kernel::cuda
