#include "emulator/instructions.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace headwise::emulator {
namespace {

std::uint16_t half_of(std::uint32_t pair, int half) { return pair >> (16 * half) & 0xffff; }

std::uint16_t to_float16(float magnitude) {
  if (magnitude >= 65520) {
    return 0x7c00;
  }
  const int exponent = std::max(std::ilogb(std::max(magnitude, 0x1p-30F)), -14);
  return ((exponent + 14) << 10) + std::lrint(std::ldexp(magnitude, 10 - exponent));
}

}  // namespace

std::uint16_t narrow(Element type, float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (std::isnan(value)) {
    return 0x7fff;
  }
  return type == Element::BFloat16 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16
                                   : (bits >> 16 & 0x8000) | to_float16(std::abs(value));
}

float widen(Element type, std::uint16_t bits) {
  if (type == Element::BFloat16) {
    return std::bit_cast<float>(std::uint32_t{bits} << 16);
  }
  const std::uint32_t moved = (bits & 0x8000U) << 16 | (bits & 0x7fffU) << 13;
  const bool is_finite = (bits & 0x7c00) != 0x7c00;
  return is_finite ? std::bit_cast<float>(moved) * 0x1p112F
                   : std::bit_cast<float>(moved | 0x7f800000U);
}

Place place_in_a(int lane, int value) {
  return {lane / 4 + value / 2 % 2 * 8, lane % 4 * 2 + value % 2 + value / 4 * 8};
}

Place place_in_b(int lane, int value) {
  return {lane % 4 * 2 + value % 2 + value / 2 * 8, lane / 4};
}

Place place_in_c(int lane, int value) { return place_in_a(lane, value); }

Warp<Sums> multiply_add(Element type, const Warp<Factors>& factors) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const auto [row, column] = place_in_a(lane, value);
      a[row][column] = widen(type, half_of(factors[lane].a[value / 2], value % 2));
    }
    for (int value = 0; value < 4; ++value) {
      const auto [row, column] = place_in_b(lane, value);
      b[row][column] = widen(type, half_of(factors[lane].b[value / 2], value % 2));
    }
  }
  float product[16][8]{};
  for (int row = 0; row < 16; ++row) {
    for (int depth = 0; depth < 16; ++depth) {
      for (int column = 0; column < 8; ++column) {
        product[row][column] += a[row][depth] * b[depth][column];
      }
    }
  }
  Warp<Sums> sums;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int value = 0; value < 4; ++value) {
      const auto [row, column] = place_in_c(lane, value);
      sums[lane][value] = factors[lane].c[value] + product[row][column];
    }
  }
  return sums;
}

Warp<Fragment> load_matrices(bool transposed, const Warp<MatrixRow>& rows) {
  Warp<Fragment> fragments{};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const int matrix = value / 2;
      const auto [row, column] = place_in_c(lane, value % 2);
      const std::uint32_t bits =
          transposed ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
      fragments[lane][matrix] |= bits << (16 * (value % 2));
    }
  }
  return fragments;
}

/// Bits 7 and up of an address are added, without carry, to its chunk's number.
int offset_in(const SharedMatrix& x, int row, int column) {
  const int plain = x.tile + x.within + row / 8 * x.step + row % 8 * x.row_bytes + 2 * column;
  return plain ^ (plain >> 7 & (x.row_bytes / 16 - 1)) << 4;
}

/// Each 8 x 8 matrix is served by itself, and a row takes four of the 32 banks.
int bank_conflicts(const Warp<int>& offsets) {
  int conflicts = 0;
  for (int first = 0; first < kLanes; first += 8) {
    std::array<int, 8> rows_in_banks{};
    for (int lane = first; lane < first + 8; ++lane) {
      ++rows_in_banks[offsets[lane] / 16 % 8];
    }
    conflicts += std::ranges::max(rows_in_banks) - 1;
  }
  return conflicts;
}

}  // namespace headwise::emulator
