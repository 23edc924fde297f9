// Vector arithmetic. Like every -inl.h file, this is compiled once for each SIMD target.
#if defined(HEADWISE_KERNEL_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_VECTOR_INL_H
#undef HEADWISE_KERNEL_VECTOR_INL_H
#else
#define HEADWISE_KERNEL_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numbers>

#include "kernel/range.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr hn::RebindToUnsigned<Floats> kWords;
constexpr hn::RebindToSigned<Floats> kInts;

constexpr std::int64_t kLanes = HWY_LANES(float);
constexpr float kHidden = -std::numeric_limits<float>::infinity();

constexpr std::int64_t padded(std::int64_t count) { return round_up(count, kLanes); }

HWY_INLINE Vec splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vec load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Vec value, float* to) { hn::StoreU(value, kFloats, to); }

/// The first `count` floats, which are at most a vector, and then zeros.
HWY_INLINE Vec load_first(const float* from, std::int64_t count) {
  if (count == kLanes) {
    return load(from);
  }
#if HWY_MEM_OPS_MIGHT_FAULT
  float lanes[kLanes] = {};
  std::copy_n(from, count, lanes);
  return load(lanes);
#else
  return hn::MaskedLoad(hn::FirstN(kFloats, count), kFloats, from);
#endif
}

HWY_INLINE void store_first(Vec value, float* to, std::int64_t count) {
  if (count == kLanes) {
    return store(value, to);
  }
#if HWY_MEM_OPS_MIGHT_FAULT
  float lanes[kLanes];
  store(value, lanes);
  std::copy_n(lanes, count, to);
#else
  hn::BlendedStore(value, hn::FirstN(kFloats, count), kFloats, to);
#endif
}

HWY_INLINE void add_first(Vec value, float* to, std::int64_t count) {
  store_first(hn::Add(value, load_first(to, count)), to, count);
}

/// Calls `visit(first, count)` for each vector of `size` floats. Only the last may be short.
template <class Visit>
HWY_INLINE void for_each_vector(std::int64_t size, const Visit& visit) {
  std::int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) {
    visit(first, kLanes);
  }
  if (first < size) {
    visit(first, size - first);
  }
}

HWY_INLINE float sum_of_lanes(Vec value) { return hn::GetLane(hn::SumOfLanes(kFloats, value)); }

/// The dot product of two rows whose `width` is whole vectors.
HWY_INLINE float dot(const float* a, const float* b, std::int64_t width) {
  Vec sum = hn::Mul(load(a), load(b));
  for (std::int64_t c = kLanes; c < width; c += kLanes) {
    sum = hn::MulAdd(load(a + c), load(b + c), sum);
  }
  return sum_of_lanes(sum);
}

/// Lane i of the result is the sum of all lanes of `vectors[i % kCount]`.
template <std::size_t kCount>
HWY_INLINE Vec sum_each(Vec (&vectors)[kCount]) {
#if HWY_TARGET != HWY_SCALAR
  // Each pass adds neighbouring lanes, and packs two vectors of the results into one.
#pragma GCC unroll 4
  for (std::size_t pass = 1; pass < kLanes; pass *= 2) {
    const std::size_t left = std::max<std::size_t>(kCount / pass, 1);
#pragma GCC unroll 8
    for (std::size_t i = 0; i < left; i += 2) {
      const Vec first = vectors[i];
      const Vec second = vectors[(i + 1) % left];
      vectors[i / 2] =
          hn::Add(hn::ConcatEven(kFloats, second, first), hn::ConcatOdd(kFloats, second, first));
    }
  }
#endif
  return vectors[0];
}

/// e^x for x <= 0, as 2^n * 2^r with n whole and |r| <= 1/2. NaN stays NaN. Results below
/// 2^-100 become 0, which keeps the products that follow clear of slow denormal numbers.
HWY_INLINE Vec exp_nonpositive(Vec x) {
  const Vec log2_e = splat(std::numbers::log2e_v<float>);
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves n + 127 in the lowest bits.
  const Vec rounder = splat(0x1.8p23F + 127);
  const Vec shifted = hn::MulAdd(x, log2_e, rounder);
  const Vec r = hn::MulAdd(x, log2_e, hn::Sub(rounder, shifted));
  const Vec two_to_n = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, shifted)));

  // A minimax fit of 2^r, exact at 0, with a relative error under 1e-7.
  Vec two_to_r = hn::MulAdd(splat(1.32647273e-3F), r, splat(9.67151279e-3F));
  two_to_r = hn::MulAdd(two_to_r, r, splat(5.55073374e-2F));
  two_to_r = hn::MulAdd(two_to_r, r, splat(0.240222421F));
  two_to_r = hn::MulAdd(two_to_r, r, splat(0.693146978F));  // NOLINT(*-std-numbers): not ln 2
  two_to_r = hn::MulAdd(two_to_r, r, splat(1));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-69.3F)), hn::Mul(two_to_r, two_to_n));
}

/// What to subtract from a row's scores: their maximum, or 0 while all are hidden.
HWY_INLINE Vec finite_shift(Vec max) {
  return hn::IfThenZeroElse(hn::Eq(max, splat(kHidden)), max);
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
