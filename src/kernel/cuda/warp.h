// A matrix in the registers of a warp's 32 lanes, as tensor cores lay it out.
#pragma once

#include "kernel/cuda/primitives.h"

namespace headwise::kernel::cuda {

constexpr int kLanes = 32;

HEADWISE_DEVICE int lane() { return thread_index() % kLanes; }
HEADWISE_DEVICE int warp() { return thread_index() / kLanes; }

/// A loop whose index is a constant in each round, so that the arrays it indexes stay in registers.
template <int kCount, class Body>
HEADWISE_DEVICE void unrolled(const Body& body) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    body(index);
  }
}

/// Combines `value` over each group of `kGroup` neighbouring lanes. All of them get the result.
template <int kGroup, class T, class Combine>
HEADWISE_DEVICE T across_lanes(T value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < kGroup; distance *= 2) {
    value = combine(value, from_lane(value, lane() ^ distance));
  }
  return value;
}

/// A `value` that all lanes share. Told so, the compiler works with it once for the whole warp.
template <class T>
HEADWISE_DEVICE T uniform(T value) {
  return from_lane(value, 0);
}

template <class T>
HEADWISE_DEVICE T least_of_lanes(T value) {
  return uniform(across_lanes<kLanes>(value, [](T a, T b) { return a < b ? a : b; }));
}

template <class T>
HEADWISE_DEVICE T most_of_lanes(T value) {
  return uniform(across_lanes<kLanes>(value, [](T a, T b) { return a > b ? a : b; }));
}

template <class T>
HEADWISE_DEVICE T sum_of_lanes(T value) {
  return across_lanes<kLanes>(value, [](T a, T b) { return a + b; });
}

/// Four neighbouring lanes share each row of a matrix.
HEADWISE_DEVICE float sum_over_row(float value) {
  return across_lanes<4>(value, [](float a, float b) { return a + b; });
}

HEADWISE_DEVICE float max_over_row(float value) {
  return across_lanes<4>(value, [](float a, float b) { return fmaxf(a, b); });
}

/// The row and the column of a warp's matrix that this lane holds as `at[r][c]`: one row in every
/// eight, and two adjacent columns in every eight.
HEADWISE_DEVICE int row_of(int r) { return 8 * r + lane() / 4; }
HEADWISE_DEVICE int column_of(int c) { return 8 * (c / 2) + 2 * (lane() % 4) + c % 2; }

template <int kRows, int kColumns>
struct WarpMatrix {
  static constexpr int kLaneRows = kRows / 8;
  static constexpr int kLaneColumns = kColumns / 4;

  /// Calls `body(r, c)` for each of the lane's elements.
  template <class Body>
  static HEADWISE_DEVICE void for_each(const Body& body) {
    unrolled<kLaneRows>([&](int r) { unrolled<kLaneColumns>([&](int c) { body(r, c); }); });
  }

  /// The same, column by column, as `body(r, c, of_column(c))`.
  template <class OfColumn, class Body>
  static HEADWISE_DEVICE void for_each(const OfColumn& of_column, const Body& body) {
    unrolled<kLaneColumns>([&](int c) {
      const auto shared = of_column(c);
      unrolled<kLaneRows>([&](int r) { body(r, c, shared); });
    });
  }

  /// The 16 x 16 square `(m, n)`, rounded to be the left factor of a product.
  template <Element kType>
  HEADWISE_DEVICE Fragment square(int m, int n) const {
    const auto pair = [&](int r, int c) { return pack<kType>(at[r][c], at[r][c + 1]); };
    return {pair(2 * m, 4 * n), pair(2 * m + 1, 4 * n), pair(2 * m, 4 * n + 2),
            pair(2 * m + 1, 4 * n + 2)};
  }

  /// Adds the product of two squares to the square `(m, n)`.
  template <Element kType>
  HEADWISE_DEVICE void add_product(int m, int n, const Fragment& left, const Fragment& right) {
    multiply_add<kType>(&at[2 * m][4 * n], &at[2 * m + 1][4 * n], left, right[0], right[1]);
    multiply_add<kType>(&at[2 * m][4 * n + 2], &at[2 * m + 1][4 * n + 2], left, right[2], right[3]);
  }

  float at[kLaneRows][kLaneColumns]{};
};

}  // namespace headwise::kernel::cuda
