// All that the kernel asks of any GPU. The tests' emulator has a header of the same name, which
// implements these on a CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "kernel/array.h"

#define HEADWISE_DEVICE __device__ __forceinline__

namespace headwise::kernel::cuda {

HEADWISE_DEVICE int thread_index() {
  __builtin_assume(threadIdx.x < 1024);  // or each division by a power of two would mind a sign
  return static_cast<int>(threadIdx.x);
}
HEADWISE_DEVICE std::uint32_t block_index() { return blockIdx.x; }

/// `value`, with its origin hidden from the compiler, which then moves no work across this call.
template <class Word>
HEADWISE_DEVICE Word opaque(Word value) {
  asm volatile("" : "+r"(value));
  return value;
}

HEADWISE_DEVICE float opaque(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

/// Waits for every thread of the block, and makes their finished writes visible.
HEADWISE_DEVICE void barrier() { __syncthreads(); }

// Every lane of a warp must make the calls that have "lane" or "matrices" in their name, and
// those of `multiply_add`, together.

template <class T>
HEADWISE_DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

HEADWISE_DEVICE bool in_all_lanes(bool holds) { return __all_sync(~0U, holds); }

template <class T>
HEADWISE_DEVICE T load_global(const T* address) {
  return *address;
}

template <class T>
HEADWISE_DEVICE void store_global(T* address, const T& value) {
  *address = value;
}

HEADWISE_DEVICE void add_atomically(float* address, float value) { atomicAdd(address, value); }

/// The same for two neighbours, at an address that is a multiple of 8.
HEADWISE_DEVICE void add_atomically(float* address, float first, float second) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(address), {first, second});
#else
  atomicAdd(address, first);
  atomicAdd(address + 1, second);
#endif
}

/// A place in the block's shared memory is an offset in bytes.
extern __shared__ __align__(1024) char shared_memory[];

HEADWISE_DEVICE std::uint32_t shared_address(int offset) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared_memory)) + offset;
}

template <class T>
HEADWISE_DEVICE T load_shared(int offset) {
  return *reinterpret_cast<const T*>(shared_memory + offset);
}

template <class T>
HEADWISE_DEVICE void store_shared(int offset, const T& value) {
  *reinterpret_cast<T*>(shared_memory + offset) = value;
}

/// Starts to copy 16 bytes to shared memory, or to zero them without reading `source`.
HEADWISE_DEVICE void start_copy(int offset, const void* source, bool read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(offset)),
               "l"(source), "r"(read ? 16 : 0));
}

/// Waits for this thread's own copies.
HEADWISE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// A lane's share of a 16 x 16 matrix of 16-bit numbers: a pair from each 8 x 8 quarter.
using Fragment = std::array<std::uint32_t, 4>;

/// Loads four 8 x 8 matrices. Lane `l` gives the offset of row `l % 8` of matrix `l / 8`.
template <bool kTransposed>
HEADWISE_DEVICE Fragment load_matrices(int offset) {
  Fragment x;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(offset)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(offset)));
  }
  return x;
}

/// C += A B, for A of 16 x 16 and B of 16 x 8. A lane holds two adjacent sums in an `upper` row of
/// C, and two in the row eight `lower`.
template <Element kType>
HEADWISE_DEVICE void multiply_add(float* upper, float* lower, const Fragment& a, std::uint32_t b0,
                                  std::uint32_t b1) {
#define HEADWISE_MMA(types)                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == Element::BFloat16) {
    HEADWISE_MMA("bf16.bf16");
  } else {
    HEADWISE_MMA("f16.f16");
  }
#undef HEADWISE_MMA
}

/// Two numbers rounded to 16 bits, with the first in the low half.
template <Element kType>
HEADWISE_DEVICE std::uint32_t pack(float first, float second) {
  if constexpr (kType == Element::BFloat16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

template <Element kType>
HEADWISE_DEVICE float widen(std::uint16_t bits) {
  float value = __uint_as_float(std::uint32_t{bits} << 16);
  if constexpr (kType == Element::Float16) {
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  }
  return value;
}

/// 2^x, within two roundings, and 0 where it would be denormal.
HEADWISE_DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class Kernel, class Arguments>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksAtOnce)
    run_block(const __grid_constant__ Arguments arguments) {
  Kernel::run(arguments);
}

/// Queues `Kernel::run(arguments)` for `Kernel::kThreads` threads in each block.
template <class Kernel, class Arguments>
void launch(std::uint32_t blocks, void* stream, const Arguments& arguments) {
  const auto check = [](cudaError_t error) {
    if (error != cudaSuccess) {
      cudaGetLastError();  // or the next launch would report it again
      throw std::runtime_error(std::string("headwise's CUDA kernel failed to launch: ") +
                               cudaGetErrorString(error));
    }
  };
  constexpr int kGivenUnasked = 48 << 10;
  if (Kernel::kSharedBytes > kGivenUnasked) {
    check(cudaFuncSetAttribute(run_block<Kernel, Arguments>,
                               cudaFuncAttributeMaxDynamicSharedMemorySize, Kernel::kSharedBytes));
  }
  run_block<Kernel>
      <<<blocks, Kernel::kThreads, Kernel::kSharedBytes, static_cast<cudaStream_t>(stream)>>>(
          arguments);
  check(cudaGetLastError());
}

}  // namespace headwise::kernel::cuda
