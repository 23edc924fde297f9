// The two forward products for a few query rows, as in decoding. Little is done with each key,
// so these wait for memory: they go through K and V once, whole rows at a time, and ask ahead.
#if defined(HEADWISE_KERNEL_FEW_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_FEW_ROWS_INL_H
#undef HEADWISE_KERNEL_FEW_ROWS_INL_H
#else
#define HEADWISE_KERNEL_FEW_ROWS_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "kernel/cpu/attention/panel.h"
#include "kernel/cpu/simd/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

constexpr std::int64_t kFewRows = std::min(kFewQueryRows, kLanes);
constexpr std::int64_t kKeysAhead = 12;

/// to[key][row] = keys[key] . rows[row], with the vectors along the width. `rows` has `count`
/// rows, then zeros up to kFewRows. `to` needs room for a multiple of four keys.
template <std::int64_t kRows = kFewRows>
void dot_with_few_rows(MatrixView keys, std::int64_t key_count, MatrixView rows, std::int64_t count,
                       Matrix to) {
  if constexpr (kRows > 1) {
    if (count <= kRows / 2) {
      return dot_with_few_rows<kRows / 2>(keys, key_count, rows, count, to);
    }
  }
  constexpr std::int64_t kKeys = std::min<std::int64_t>(kLanes / kRows, 4);
  for (std::int64_t first = 0; first < key_count; first += kKeys) {
    Vec sums[kKeys * kRows];
#pragma GCC unroll 16
    for (Vec& sum : sums) {
      sum = hn::Zero(kFloats);
    }
    for (std::int64_t c = 0; c < rows.stride; c += kLanes) {
#pragma GCC unroll 4
      for (std::int64_t j = 0; j < kKeys; ++j) {
        const float* key = keys[std::min(first + j, key_count - 1)] + c;
        __builtin_prefetch(key + kKeysAhead * keys.stride);
#pragma GCC unroll 8
        for (std::int64_t row = 0; row < kRows; ++row) {
          sums[j * kRows + row] = hn::MulAdd(load(key), load(rows[row] + c), sums[j * kRows + row]);
        }
      }
    }
    const Vec totals = sum_each(sums);
    for (std::int64_t j = 0; j < kKeys; ++j) {
      const auto from =
          hn::And(hn::Iota(kInts, static_cast<int>(j * kRows)), hn::Set(kInts, kLanes - 1));
      store(hn::TableLookupLanes(totals, hn::IndicesFromVec(kFloats, from)), to[first + j]);
    }
  }
}

/// `multiply<Left::Transposed>` in Write::Add mode with a decay, from depth `first` on.
template <std::int64_t kKeys = 4>
void add_to_few_rows(const Product& product, std::int64_t first = 0) {
  const Product p = product;  // a copy that the stores to C cannot alias
  for (; first + kKeys <= p.depth; first += kKeys) {
    const MatrixView values = p.b.from(first);
    for (std::int64_t row = 0; row < p.rows; ++row) {
      for (std::int64_t j = row; j < kKeys; j += p.rows) {  // the rows share this out
        prefetch(values[j + kKeysAhead], p.columns * std::int64_t{sizeof(float)});
      }
      const Vec decay = splat(first == 0 ? p.decay[row] : 1);
      Vec weights[kKeys];
      for (std::int64_t j = 0; j < kKeys; ++j) {
        weights[j] = splat(p.a[first + j][row]);
      }
      for (std::int64_t c = 0; c < p.columns; c += kLanes) {
        Vec sum = hn::Mul(weights[0], load(values[0] + c));
        for (std::int64_t j = 1; j < kKeys; ++j) {
          sum = hn::MulAdd(weights[j], load(values[j] + c), sum);
        }
        store(hn::MulAdd(load(p.c[row] + c), decay, sum), p.c[row] + c);
      }
    }
  }
  if constexpr (kKeys > 1) {
    add_to_few_rows<1>(product, first);
  }
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
