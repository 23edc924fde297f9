// bfloat16 numbers in pairs, each in the place of one float, with the first in the low half. With
// AVX-512 BF16 or Arm's BF16, one instruction multiplies two such vectors and adds both products to
// a float's sum, which is twice the rate of float32. Highway 1.0.3, which Debian 12 has, lacks
// both.
#if defined(HEADWISE_KERNEL_PAIRS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_PAIRS_INL_H
#undef HEADWISE_KERNEL_PAIRS_INL_H
#else
#define HEADWISE_KERNEL_PAIRS_INL_H
#endif

#include <sys/auxv.h>

#include <cstdint>
#include <type_traits>

#include "kernel/cpu/simd/buffer.h"
#include "kernel/cpu/simd/copy-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

/// In place of a `From`, for factors that are pairs.
struct InPairs : FromFloat32 {};
/// The same for bfloat16 that is paired as it is read. Each "row" is two, half its stride apart.
struct PairingRows : FromBFloat16 {};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
HWY_INLINE bool has_pair_products() { return __builtin_cpu_supports("avx512bf16") != 0; }

HWY_INLINE Vec add_pair_products(Vec a, Vec b, Vec sum) {
  __m512 raw = sum.raw;  // g++ would keep a struct that `asm` writes to in memory
  asm("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  return Vec{raw};
}

/// The numbers of `first` and then those of `second`, rounded to the nearest.
HWY_INLINE Vec narrowed(Vec first, Vec second) {
  __m512 both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first.raw), "v"(second.raw));
  return Vec{both};
}

/// The order that pairs each of a vector's numbers with the one `gap` places after it.
HWY_INLINE __m512i pairing(std::uint32_t gap) {
  const auto lanes = hn::Iota(kWords, 0);
  return hn::Add(hn::Or(lanes, hn::ShiftLeft<16>(lanes)), hn::Set(kWords, gap << 16)).raw;
}

/// Each lane of `first` with that lane of `second`.
HWY_INLINE Vec paired(Vec first, Vec second) {
  const __m512i both = _mm512_castps_si512(narrowed(first, second).raw);
  return Vec{_mm512_castsi512_ps(_mm512_permutexvar_epi16(pairing(kLanes), both))};
}

/// The same for numbers in memory.
HWY_INLINE Vec paired(const std::uint16_t* first, const std::uint16_t* second) {
  const auto at = [](const std::uint16_t* from) HWY_ATTR {
    return _mm512_castsi256_si512(hn::LoadU(hn::Rebind<std::uint16_t, Floats>(), from).raw);
  };
  return Vec{
      _mm512_castsi512_ps(_mm512_permutex2var_epi16(at(first), pairing(2 * kLanes), at(second)))};
}
#elif HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON
HWY_INLINE bool has_pair_products() {
  static const bool kHas = (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
  return kHas;
}

HWY_INLINE Vec add_pair_products(Vec a, Vec b, Vec sum) {
  float32x4_t raw = sum.raw;
  asm(".arch_extension bf16; bfdot %0.4s, %1.8h, %2.8h" : "+w"(raw) : "w"(a.raw), "w"(b.raw));
  return Vec(raw);
}

HWY_INLINE uint16x4_t narrowed(Vec numbers) {
  uint16x4_t halves;
  asm(".arch_extension bf16; bfcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(numbers.raw));
  return halves;
}

HWY_INLINE Vec narrowed(Vec first, Vec second) {
  return Vec(vreinterpretq_f32_u16(vcombine_u16(narrowed(first), narrowed(second))));
}

HWY_INLINE Vec paired(uint16x4_t first, uint16x4_t second) {
  return Vec(vreinterpretq_f32_u32(vsliq_n_u32(vmovl_u16(first), vmovl_u16(second), 16)));
}
HWY_INLINE Vec paired(Vec first, Vec second) { return paired(narrowed(first), narrowed(second)); }
HWY_INLINE Vec paired(const std::uint16_t* first, const std::uint16_t* second) {
  return paired(vld1_u16(first), vld1_u16(second));
}
#else
constexpr bool has_pair_products() { return false; }
HWY_INLINE Vec add_pair_products(Vec /*a*/, Vec /*b*/, Vec /*sum*/) { __builtin_unreachable(); }
HWY_INLINE Vec narrowed(Vec /*first*/, Vec /*second*/) { __builtin_unreachable(); }
template <class Numbers>
HWY_INLINE Vec paired(Numbers /*first*/, Numbers /*second*/) {
  __builtin_unreachable();
}
#endif

/// A vector of a matrix whose rows are `stride` apart.
template <class From>
HWY_INLINE Vec load_factor(const typename From::Stored* from, std::int64_t stride) {
  if constexpr (std::is_same_v<From, PairingRows>) {
    return paired(from, from + stride / 2);
  } else {
    return From::widen(from);
  }
}

template <class From>
constexpr bool kGivesPairs = std::is_same_v<From, InPairs> || std::is_same_v<From, PairingRows>;

template <class From>
HWY_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  return kGivesPairs<From> ? add_pair_products(a, b, sum) : hn::MulAdd(a, b, sum);
}

constexpr std::int64_t pairs_in(std::int64_t count) { return divide_up(count, 2); }

/// Pairs the neighbouring columns of each row, whose stride is whole vectors. Zeros fill the last.
inline MatrixView pair_columns(MatrixView from, std::int64_t rows, Buffer<float>& buffer) {
  const std::int64_t stride = padded(pairs_in(from.stride));
  const Matrix to{buffer.reserve(rows * stride), stride};
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t c = 0; c < from.stride; c += 2 * kLanes) {
      const Vec second = c + kLanes < from.stride ? load(from[row] + c + kLanes) : splat(0);
      store(narrowed(load(from[row] + c), second), to[row] + c / 2);
    }
  }
  return to.view();
}

/// Pairs neighbouring `rows`, an even one with the next. `from` starts with the first of them, and
/// zeros stand in for one that is missing at either end.
inline MatrixView pair_rows(MatrixView from, Range rows, Buffer<float>& buffer) {
  const Matrix to{buffer.reserve((rows.size() / 2 + 1) * from.stride), from.stride};
  float* pair = to.data;
  for (std::int64_t row = -(rows.begin % 2); row < rows.size(); row += 2, pair += to.stride) {
    for (std::int64_t c = 0; c < from.stride; c += kLanes) {
      store(paired(row >= 0 ? load(from[row] + c) : splat(0),
                   row + 1 < rows.size() ? load(from[row + 1] + c) : splat(0)),
            pair + c);
    }
  }
  return to.view();
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
