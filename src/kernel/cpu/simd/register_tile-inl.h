// The one matrix product behind the projections and all seven of attention's products.
#if defined(HEADWISE_KERNEL_REGISTER_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_REGISTER_TILE_INL_H
#undef HEADWISE_KERNEL_REGISTER_TILE_INL_H
#else
#define HEADWISE_KERNEL_REGISTER_TILE_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "kernel/cpu/simd/copy-inl.h"
#include "kernel/cpu/simd/pairs-inl.h"
#include "kernel/cpu/simd/prefetches.h"
#include "kernel/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

/// C = A B, or C += A B. Elements of A are broadcast one at a time, so A may be transposed
/// for free; B and C are read in whole vectors, and B is widened as `From` does it.
template <class From = FromFloat32>
struct Product {
  MatrixView a;                         // [rows, depth], or [depth, rows] when transposed
  Rows<const typename From::Stored> b;  // [depth, columns]
  Matrix c;                             // [rows, columns]
  std::int64_t rows = 0;
  std::int64_t columns = 0;  // whole vectors
  std::int64_t depth = 0;    // at least 1
  Write mode = Write::Set;
  const float* decay = nullptr;  // [rows]; with Write::Add, multiplies the old rows of C
  float factor = 1;              // of A B, if they are in pairs
};

enum class Left : std::uint8_t { AsIs, Transposed };

// The accumulators take three quarters of the registers; B and one element of A take the rest.
constexpr int kRegisters = HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3) ? 32 : 16;
constexpr int kAccumulators = kRegisters * 3 / 4;
constexpr int kMostVectors = kRegisters / 8;

/// kRows x kVectors vectors of C, summed in registers.
template <Left kLeft, int kRows, int kVectors, class From>
HWY_INLINE void multiply_in_registers(const Product<From>& p, auto& prefetches, std::int64_t row,
                                      std::int64_t column) {
  const std::int64_t row_step = kLeft == Left::AsIs ? p.a.stride : 1;
  const std::int64_t depth_step = kLeft == Left::AsIs ? 1 : p.a.stride;
  const float* a = p.a.data + row * row_step;
  const auto* b = p.b.data + column;
  const auto turn = prefetches.take(p.depth);

  Vec sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] = hn::Zero(kFloats);
  }
  std::int64_t k = 0;
  do {
    turn.ask(k);
    Vec right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      right[v] = load_factor<From>(b + k * p.b.stride + v * kLanes, p.b.stride);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vec left = splat(a[k * depth_step + r * row_step]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = multiply_add<From>(left, right[v], sums[r][v]);
      }
    }
  } while (++k < p.depth);

  if constexpr (kGivesPairs<From>) {
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = hn::Mul(sums[i / kVectors][i % kVectors], splat(p.factor));
    }
  }
  const Matrix c = p.c.from(row, column);
  if (p.mode == Write::Add) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vec decay = splat(p.decay != nullptr ? p.decay[row + r] : 1);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::MulAdd(load(c[r] + v * kLanes), decay, sums[r][v]);
      }
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(sums[i / kVectors][i % kVectors], c[i / kVectors] + i % kVectors * kLanes);
  }
}

/// A strip of C, kVectors wide, from `row` down; what is left over takes fewer rows at a time.
template <Left kLeft, int kRows, int kVectors, class From>
HWY_INLINE void multiply_strip(const Product<From>& p, auto& prefetches, std::int64_t row,
                               std::int64_t column) {
  for (; row + kRows <= p.rows; row += kRows) {
    multiply_in_registers<kLeft, kRows, kVectors>(p, prefetches, row, column);
  }
  if constexpr (kRows > 1) {
    multiply_strip<kLeft, std::min(kRows - 1, 4), kVectors>(p, prefetches, row, column);
  }
}

/// The columns of C from `column` on; what is left over takes a narrower strip.
template <Left kLeft, class From = FromFloat32, int kVectors = kMostVectors,
          class Ahead = const NoPrefetches>
HWY_NOINLINE void multiply(const Product<From>& product, Ahead& prefetches = {},
                           std::int64_t column = 0) {
  const Product<From> p = product;  // a copy that the stores to C cannot alias
  for (; column + kVectors * kLanes <= p.columns; column += kVectors * kLanes) {
    multiply_strip<kLeft, std::min(kAccumulators / kVectors, 8), kVectors>(p, prefetches, 0,
                                                                           column);
  }
  if constexpr (kVectors > 1) {
    if (column < p.columns) {
      multiply<kLeft, From, kVectors - 1>(product, prefetches, column);
    }
  }
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
