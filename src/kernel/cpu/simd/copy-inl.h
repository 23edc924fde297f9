// Moves rows between the caller's arrays, of any type and stride, and packed float matrices.
#if defined(HEADWISE_KERNEL_COPY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_COPY_INL_H
#undef HEADWISE_KERNEL_COPY_INL_H
#else
#define HEADWISE_KERNEL_COPY_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "kernel/array.h"
#include "kernel/cpu/simd/prefetches.h"
#include "kernel/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

/// Floats in rows that are `stride` apart.
template <class Float>
struct Rows {
  Float* data = nullptr;
  std::int64_t stride = 0;

  Float* operator[](std::int64_t row) const { return data + row * stride; }
  Rows from(std::int64_t row, std::int64_t column = 0) const {
    return {data + row * stride + column, stride};
  }
  Rows<const Float> view() const { return {data, stride}; }
};
using Matrix = Rows<float>;
using MatrixView = Rows<const float>;

/// The caller's rows lie a whole projection apart, which is too far for the hardware to fetch
/// ahead. Wide ones are asked for later, or they would push each other out of the L1 cache.
constexpr std::int64_t rows_ahead(std::int64_t width) { return width > 64 ? 4 : 16; }

template <class Bits>
HWY_INLINE auto load_bits(const Bits* from) {
  return hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<Bits, Floats>(), from));
}

struct FromFloat32 {
  using Stored = float;
  static HWY_INLINE Vec widen(const float* from) { return load(from); }
};

struct FromBFloat16 {
  using Stored = std::uint16_t;
  static HWY_INLINE Vec widen(const Stored* from) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3  // one instruction, where Highway's way takes two
    const auto bits = _mm512_castsi256_si512(hn::LoadU(hn::Rebind<Stored, Floats>(), from).raw);
    const auto order = hn::ShiftLeft<16>(hn::Iota(kWords, 0));
    return Vec{_mm512_castsi512_ps(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, order.raw, bits))};
#else
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(load_bits(from)));
#endif
  }
};

struct FromFloat16 {
  using Stored = std::uint16_t;
  static HWY_INLINE Vec widen(const Stored* from) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    const hn::Rebind<hwy::float16_t, Floats> halves;
    return hn::PromoteTo(kFloats, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(from)));
#else
    // Highway's own conversion loses infinity and NaN on targets that have no instruction for it.
    const auto bits = hn::BitCast(kInts, load_bits(from));
    const auto magnitude = hn::And(bits, hn::Set(kInts, 0x7fff));
    const auto special = hn::Gt(magnitude, hn::Set(kInts, 0x7bff));
    const auto bias =
        hn::IfThenElse(special, hn::Set(kInts, (255 - 31) << 23), hn::Set(kInts, (127 - 15) << 23));
    const Vec normal = hn::BitCast(kFloats, hn::Add(hn::ShiftLeft<13>(magnitude), bias));
    const Vec subnormal = hn::Mul(hn::ConvertTo(kFloats, magnitude), splat(0x1p-24F));
    const auto tiny = hn::RebindMask(kFloats, hn::Lt(magnitude, hn::Set(kInts, 0x400)));
    return hn::CopySignToAbs(hn::IfThenElse(tiny, subnormal, normal),
                             hn::BitCast(kFloats, hn::ShiftLeft<16>(bits)));
#endif
  }
};

struct FromBool {
  using Stored = std::uint8_t;
  static HWY_INLINE Vec widen(const Stored* from) {
    return hn::ConvertTo(kFloats, hn::BitCast(kInts, load_bits(from)));
  }
};

template <class From, class Stored = From::Stored>
HWY_INLINE void read_as(const void* row, std::int64_t stride, std::int64_t count, Vec factor,
                        float* to) {
  const auto* from = static_cast<const Stored*>(row);
  std::int64_t c = 0;
  if (stride == 1) {
    for (; c + kLanes <= count; c += kLanes) {
      store(hn::Mul(From::widen(from + c), factor), to + c);
    }
  }
  for (; c < count; c += kLanes) {
    Stored gathered[kLanes] = {};
    for (std::int64_t lane = 0; lane < std::min(kLanes, count - c); ++lane) {
      gathered[lane] = from[(c + lane) * stride];
    }
    store(hn::Mul(From::widen(gathered), factor), to + c);
  }
}

HWY_NOINLINE inline void read_any_row(const Input& array, const void* row, std::int64_t count,
                                      float* to, float factor) {
  const std::int64_t stride = array.strides.column;
  switch (array.type) {
    case Element::Float32:
      return read_as<FromFloat32>(row, stride, count, splat(factor), to);
    case Element::BFloat16:
      return read_as<FromBFloat16>(row, stride, count, splat(factor), to);
    case Element::Float16:
      return read_as<FromFloat16>(row, stride, count, splat(factor), to);
    case Element::Bool:
      return read_as<FromBool>(row, stride, count, splat(factor), to);
  }
}

/// Reads `count` elements of `array`, starting at `row`, times `factor`. Zeros fill up the
/// last vector.
HWY_INLINE void read_row(const Input& array, const void* row, std::int64_t count, float* to,
                         float factor = 1) {
  const std::int64_t bytes = size_of(array.type);
  prefetch<Fetch::ToRead>(
      static_cast<const char*>(row) + rows_ahead(count) * array.strides.row * bytes, count * bytes);
  if (array.type != Element::Float32 || array.strides.column != 1) {
    return read_any_row(array, row, count, to, factor);
  }
  for_each_vector(count, [&](std::int64_t c, std::int64_t n) HWY_ATTR {
    store(hn::Mul(load_first(static_cast<const float*>(row) + c, n), splat(factor)), to + c);
  });
}

enum class Write : std::uint8_t { Set, Add };

/// Writes exactly `count` floats, times `factor`.
HWY_INLINE void write_row(const float* from, std::int64_t count, float* to, Write mode,
                          float factor = 1) {
  for_each_vector(count, [&](std::int64_t c, std::int64_t n) HWY_ATTR {
    const Vec value = hn::Mul(load_first(from + c, n), splat(factor));
    mode == Write::Add ? add_first(value, to + c, n) : store_first(value, to + c, n);
  });
}

/// The same, where `row` is in `array`.
HWY_INLINE void write_row(const float* from, std::int64_t count, const Output& array, float* row,
                          Write mode, float factor = 1) {
  prefetch<Fetch::ToWrite>(row + rows_ahead(count) * array.strides.row,
                           count * std::int64_t{sizeof(float)});
  write_row(from, count, row, mode, factor);
}

#if HWY_TARGET != HWY_SCALAR
/// The first four floats of rows 0, 4, 8, ..., side by side in one vector.
template <class Tag, class From>
HWY_INLINE hn::Vec<Tag> load_every_fourth_row(Tag tag, From from) {
  constexpr auto kCount = static_cast<std::int64_t>(hn::MaxLanes(Tag()));
  if constexpr (kCount == 4) {
    return hn::LoadU(tag, from[0]);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_every_fourth_row(half, from.from(kCount / 2)),
                       load_every_fourth_row(half, from));
  }
}

template <class Tag, class To>
HWY_INLINE void store_every_fourth_row(Tag tag, hn::Vec<Tag> value, To to) {
  constexpr auto kCount = static_cast<std::int64_t>(hn::MaxLanes(Tag()));
  if constexpr (kCount == 4) {
    hn::StoreU(value, tag, to[0]);
  } else {
    const hn::Half<Tag> half;
    store_every_fourth_row(half, hn::LowerHalf(half, value), to);
    store_every_fourth_row(half, hn::UpperHalf(half, value), to.from(kCount / 2));
  }
}

/// Transposes each 4 x 4 square of the vectors `give(0)` to `give(3)`, and calls `take(i, vector)`.
template <class Give, class Take>
HWY_INLINE void transpose_squares(const Give& give, const Take& take) {
  const Vec a = give(0);
  const Vec b = give(1);
  const Vec c = give(2);
  const Vec d = give(3);
  const auto take_two = [&](std::int64_t first, Vec ac, Vec bd) HWY_ATTR {
    take(first, hn::InterleaveLower(kFloats, ac, bd));
    take(first + 1, hn::InterleaveUpper(kFloats, ac, bd));
  };
  take_two(0, hn::InterleaveLower(kFloats, a, c), hn::InterleaveLower(kFloats, b, d));
  take_two(2, hn::InterleaveUpper(kFloats, a, c), hn::InterleaveUpper(kFloats, b, d));
}
#endif

/// Calls `take(j, column)` for each column of kLanes rows. `columns` is a multiple of 4, or whole
/// vectors.
template <class From = MatrixView, class Take>
HWY_INLINE void for_each_column(From from, std::int64_t columns, const Take& take) {
#if HWY_TARGET == HWY_SCALAR
  for (std::int64_t j = 0; j < columns; ++j) {
    take(j, load(from[0] + j));
  }
#else
  // The loads place each 4 x 4 square, which leaves only the cheap shuffles within it.
  for (std::int64_t j = 0; j < columns; j += 4) {
    transpose_squares([&](std::int64_t i)
                          HWY_ATTR { return load_every_fourth_row(kFloats, from.from(i, j)); },
                      [&](std::int64_t i, Vec column) HWY_ATTR { take(j + i, column); });
  }
#endif
}

/// The reverse: sets each column of kLanes rows to `give(j)`.
template <class To, class Give>
HWY_INLINE void set_each_column(To to, std::int64_t columns, const Give& give) {
#if HWY_TARGET == HWY_SCALAR
  for (std::int64_t j = 0; j < columns; ++j) {
    store(give(j), to[0] + j);
  }
#else
  for (std::int64_t j = 0; j < columns; j += 4) {
    transpose_squares([&](std::int64_t i) HWY_ATTR { return give(j + i); },
                      [&](std::int64_t i, Vec rows)
                          HWY_ATTR { store_every_fourth_row(kFloats, rows, to.from(i, j)); });
  }
#endif
}

/// to[j][i] = from[i][j]. `rows` and `columns` are whole vectors.
HWY_NOINLINE inline void transpose(MatrixView from, std::int64_t rows, std::int64_t columns,
                                   Matrix to) {
  for (std::int64_t i = 0; i < rows; i += kLanes) {
    for_each_column(from.from(i), columns,
                    [&](std::int64_t j, Vec column) HWY_ATTR { store(column, to[j] + i); });
  }
}

/// The same for any sizes.
HWY_INLINE void transpose_slowly(MatrixView from, std::int64_t rows, std::int64_t columns,
                                 Matrix to) {
  for (std::int64_t i = 0; i < rows; ++i) {
    for (std::int64_t j = 0; j < columns; ++j) {
      to[j][i] = from[i][j];
    }
  }
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
