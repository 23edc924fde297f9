// What the kernel asks of compute capability 9.0, where a group of four warps can start a product
// and go on while it runs. All four must make each call together. The tests' emulator has a header
// of the same name.
#pragma once

#include "kernel/cuda/primitives.h"
#include "kernel/cuda/shared_matrix.h"

namespace headwise::kernel::cuda {

/// A barrier that also takes a vote.
HEADWISE_DEVICE bool in_all_threads(bool holds) { return __syncthreads_and(holds) != 0; }

/// Lets group products read what this thread has put in shared memory, after the next barrier.
HEADWISE_DEVICE void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// A batch of products lies between these two. Their registers must be ready before the first.
HEADWISE_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HEADWISE_DEVICE void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all batches but the last `kRunning`.
template <int kRunning>
HEADWISE_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kRunning) : "memory");
}

HEADWISE_DEVICE std::uint64_t descriptor_of(const SharedMatrix& x) {
  const std::uint64_t layout = (x.row_bytes == 128 ? 1U : 2U) << 30 | x.step / 16;
  return layout << 32 | (shared_address(x.tile) / 16 + x.within / 16);
}

#define HEADWISE_FOUR(c) "+f"(upper[c]), "+f"(upper[c + 1]), "+f"(lower[c]), "+f"(lower[c + 1])
#define HEADWISE_SIXTEEN(c) \
  HEADWISE_FOUR(c), HEADWISE_FOUR(c + 2), HEADWISE_FOUR(c + 4), HEADWISE_FOUR(c + 6)
#define HEADWISE_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define HEADWISE_32 \
  HEADWISE_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HEADWISE_WGMMA_IN(types, after_16, after_32, ...)                             \
  if constexpr (kColumns == 32) {                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." types " {" HEADWISE_16 \
                 "}, " after_16                                                       \
                 : HEADWISE_SIXTEEN(0)                                                \
                 : __VA_ARGS__);                                                      \
  } else {                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {" HEADWISE_32 \
                 "}, " after_32                                                       \
                 : HEADWISE_SIXTEEN(0), HEADWISE_SIXTEEN(8)                           \
                 : __VA_ARGS__);                                                      \
  }
#define HEADWISE_WGMMA(...)                     \
  if constexpr (kType == Element::BFloat16) {   \
    HEADWISE_WGMMA_IN("bf16.bf16", __VA_ARGS__) \
  } else {                                      \
    HEADWISE_WGMMA_IN("f16.f16", __VA_ARGS__)   \
  }

/// Starts C += A B, for each warp's own A of 16 x 16, and B of 16 x `kColumns`, which is 32 or 64.
template <Element kType, int kColumns>
HEADWISE_DEVICE void start_product(float* upper, float* lower, const Fragment& a,
                                   const SharedMatrix& b) {
  HEADWISE_WGMMA("{%16, %17, %18, %19}, %20, 1, 1, 1, 1;", "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;",
                 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor_of(b)))
}

/// Starts C = A B^T, or if `kAdds` C += A B^T, for A of 64 x 16 and B of `kColumns` x 16.
template <Element kType, int kColumns, bool kAdds>
HEADWISE_DEVICE void start_product_with_transpose(float* upper, float* lower, const SharedMatrix& a,
                                                  const SharedMatrix& b) {
  HEADWISE_WGMMA("%16, %17, %18, 1, 1, 0, 0;", "%32, %33, %34, 1, 1, 0, 0;", "l"(descriptor_of(a)),
                 "l"(descriptor_of(b)), "n"(int{kAdds}))
}

#undef HEADWISE_WGMMA
#undef HEADWISE_WGMMA_IN
#undef HEADWISE_32
#undef HEADWISE_16
#undef HEADWISE_SIXTEEN
#undef HEADWISE_FOUR

}  // namespace headwise::kernel::cuda
