// Dot products of a few rows with many, which are read once and where they lie. The vectors run
// along the width, so each sum is the same however many rows there are.
#if defined(HEADWISE_KERNEL_DOT_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_DOT_PRODUCTS_INL_H
#undef HEADWISE_KERNEL_DOT_PRODUCTS_INL_H
#else
#define HEADWISE_KERNEL_DOT_PRODUCTS_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernel/cpu/simd/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

/// The next function for `kRows` rows. A vector of products is summed at once, so with `kRepeats`
/// the last key stands in for those after it.
template <class From, std::int64_t kRows, bool kRepeats>
HWY_NOINLINE void dot_with_keys(MatrixView rows, Rows<const typename From::Stored> keys,
                                std::int64_t key_count, Matrix to, float factor) {
  constexpr std::int64_t kKeys = kLanes / std::bit_ceil<std::uint64_t>(kRows);
  constexpr std::int64_t kAtOnce = std::min<std::int64_t>(kKeys, 4);
  for (std::int64_t first = 0; first < key_count; first += kKeys) {
    Vec sums[kLanes];  // three rows take the room of four
#pragma GCC unroll 16
    for (Vec& sum : sums) {
      sum = hn::Zero(kFloats);
    }
#pragma GCC unroll 4
    for (std::int64_t part = 0; part < kKeys; part += kAtOnce) {
      std::int64_t c = 0;
      do {
        const auto* some = keys[first + part] + c;
#pragma GCC unroll 4
        for (std::int64_t j = 0; j < kAtOnce; ++j) {
          const std::int64_t own = kRepeats ? std::min(j, key_count - 1 - first - part) : j;
          const Vec key = From::widen(some + own * keys.stride);
#pragma GCC unroll 4
          for (std::int64_t r = 0; r < kRows; ++r) {
            Vec& sum = sums[r * kKeys + part + j];
            sum = multiply_add<From>(key, load(rows[r] + c), sum);
          }
        }
      } while ((c += kLanes) < rows.stride);
    }
    HWY_ALIGN float totals[kLanes];
    store(hn::Mul(sum_each(sums), splat(factor)), totals);
#pragma GCC unroll 4
    for (std::int64_t r = 0; r < kRows; ++r) {
      hwy::CopyBytes<kKeys * sizeof(float)>(totals + r * kKeys, to[r] + first);
    }
  }
}

/// to[row][key] = rows[row] . keys[key] * factor. Their width is the stride of `rows`, and `to` has
/// room for whole vectors.
template <class From, std::int64_t kRows = std::min<std::int64_t>(kLanes, 4)>
HWY_INLINE void dot_products(MatrixView rows, std::int64_t count,
                             Rows<const typename From::Stored> keys, std::int64_t key_count,
                             Matrix to, float factor) {
  const std::int64_t whole = key_count / kLanes * kLanes;
  std::int64_t row = 0;
  for (; row + kRows <= count; row += kRows) {
    dot_with_keys<From, kRows, false>(rows.from(row), keys, whole, to.from(row), factor);
    if (whole < key_count) {
      dot_with_keys<From, kRows, true>(rows.from(row), keys.from(whole), key_count - whole,
                                       to.from(row, whole), factor);
    }
  }
  if constexpr (kRows > 1) {
    if (row < count) {
      dot_products<From, kRows - 1>(rows.from(row), count - row, keys, key_count, to.from(row),
                                    factor);
    }
  }
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
