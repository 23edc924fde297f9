// What a GPU's instructions compute, as plain functions of a whole warp's registers.
#pragma once

#include <array>
#include <cstdint>

#include "kernel/array.h"
#include "kernel/cuda/shared_matrix.h"

namespace headwise::emulator {

using kernel::Element;
using kernel::cuda::SharedMatrix;

constexpr int kLanes = 32;
template <class T>
using Warp = std::array<T, kLanes>;
using Fragment = std::array<std::uint32_t, 4>;

/// To the nearest bfloat16 or float16, with ties to even, and back.
std::uint16_t narrow(Element type, float value);
float widen(Element type, std::uint16_t bits);

/// Where the `value`-th number of a lane lies in a matrix.
struct Place {
  int row;
  int column;
};
Place place_in_a(int lane, int value);  // 16 x 16
Place place_in_b(int lane, int value);  // 16 x 8
Place place_in_c(int lane, int value);  // 16 x 8

using Sums = std::array<float, 4>;
struct Factors {
  Fragment a;
  std::array<std::uint32_t, 2> b;
  Sums c;
};

/// mma.m16n8k16: A B + C.
Warp<Sums> multiply_add(Element type, const Warp<Factors>& factors);

/// ldmatrix.x4, given the row that each lane points to.
using MatrixRow = std::array<std::uint16_t, 8>;
Warp<Fragment> load_matrices(bool transposed, const Warp<MatrixRow>& rows);

/// Where wgmma finds an element in shared memory.
int offset_in(const SharedMatrix& x, int row, int column);

/// The extra rounds that shared memory needs to serve that load from these offsets.
int bank_conflicts(const Warp<int>& offsets);

}  // namespace headwise::emulator
