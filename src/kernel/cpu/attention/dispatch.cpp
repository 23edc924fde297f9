// Compiles the kernel once for each SIMD target, and calls the best one that the CPU has.

// Highway includes this file again for each target, so the order here matters.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu/attention/dispatch.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

#include "kernel/cpu/attention/attention.h"
#include "kernel/cpu/attention/backward-inl.h"
#include "kernel/cpu/attention/forward-inl.h"
#include "kernel/cpu/attention/tasks.h"
#include "kernel/cpu/gelu/gelu-inl.h"
#include "kernel/cpu/product/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

namespace {

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

double multiply_add_rounds(std::int64_t rounds) {
  Vec sums[kAccumulators];
#pragma GCC unroll 24
  for (int i = 0; i < kAccumulators; ++i) {
    sums[i] = splat(static_cast<float>(i));
  }
  const Vec half = splat(0.5F);
  for (std::int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Vec& sum : sums) {
      sum = hn::MulAdd(sum, half, half);
    }
  }
  Vec total = hn::Zero(kFloats);
#pragma GCC unroll 24
  for (const Vec& sum : sums) {
    total = hn::Add(total, sum);
  }
  // Every sum tends to 1, so this counts the accumulators and keeps the loop from being dropped.
  return 2.0 * kLanes * hn::GetLane(total) * static_cast<double>(rounds);
}

}  // namespace
}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headwise::kernel {

HWY_EXPORT(forward_panel);
HWY_EXPORT(backward_task);
HWY_EXPORT(multiply_block);
HWY_EXPORT(gelu_range);
HWY_EXPORT(target_name);
HWY_EXPORT(multiply_add_rounds);

void run_forward(const Panel& panel, Range keys, const ForwardResult& result) {
  HWY_DYNAMIC_DISPATCH(forward_panel)(panel, keys, result);
}

void run_backward(const Problem& problem, const BackwardTask& task, const BackwardInputs& inputs,
                  const Gradients& gradients) {
  HWY_DYNAMIC_DISPATCH(backward_task)(problem, task, inputs, gradients);
}

void run_product(const MatrixProduct& product, Range rows, Range columns) {
  HWY_DYNAMIC_DISPATCH(multiply_block)(product, rows, columns);
}

void run_gelu(const Gelu& gelu, Range range) { HWY_DYNAMIC_DISPATCH(gelu_range)(gelu, range); }

const char* simd_target() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

double saturate_multiply_add(std::int64_t rounds) {
  return HWY_DYNAMIC_DISPATCH(multiply_add_rounds)(rounds);
}

}  // namespace headwise::kernel
#endif
