// Eight neighbouring elements of a row, which a thread moves at once and computes with as floats.
#pragma once

#include "kernel/cuda/rows.h"
#include "kernel/cuda/warp.h"

namespace headwise::kernel::cuda {

/// The elements of row `i` of one head of a 16-bit `Input` or `Rows`.
template <class Array>
HEADWISE_DEVICE auto* row_in(const Array& x, std::int64_t b, std::int64_t h, std::int64_t i) {
  using Bits = std::conditional_t<std::is_same_v<Array, Rows>, std::uint16_t, const std::uint16_t>;
  return static_cast<Bits*>(x.data) + x.strides.offset(b, h, i, 0);
}

using Chunk = std::array<float, kChunk>;

/// What one instruction moves.
template <class T, int kCount = 16 / sizeof(T)>
struct alignas(kCount * sizeof(T)) Packet {
  T at[kCount];
};

template <Element kType>
HEADWISE_DEVICE Chunk load_chunk(const std::uint16_t* address) {
  const auto bits = load_global(reinterpret_cast<const Packet<std::uint16_t>*>(address));
  Chunk x;
  unrolled<kChunk>([&](int c) { x[c] = widen<kType>(bits.at[c]); });
  return x;
}

template <Element kType>
HEADWISE_DEVICE void store_chunk(std::uint16_t* address, const Chunk& x) {
  Packet<std::uint32_t> pairs;
  unrolled<kChunk / 2>([&](int c) { pairs.at[c] = pack<kType>(x[2 * c], x[2 * c + 1]); });
  store_global(reinterpret_cast<Packet<std::uint32_t>*>(address), pairs);
}

HEADWISE_DEVICE Chunk load_chunk(const float* address) {
  const auto* halves = reinterpret_cast<const Packet<float>*>(address);
  const Packet<float> a = load_global(halves);
  const Packet<float> b = load_global(halves + 1);
  return {a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3]};
}

}  // namespace headwise::kernel::cuda
