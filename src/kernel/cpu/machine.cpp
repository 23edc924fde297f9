#include "kernel/cpu/machine.h"

#include "os/cache.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu/machine.cpp"
#include <hwy/foreach_target.h>  // includes this file again for each SIMD target

#include "kernel/cpu/simd/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

namespace {

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

std::int64_t lanes() { return kLanes; }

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

HWY_EXPORT(target_name);
HWY_EXPORT(lanes);
HWY_EXPORT(multiply_add_rounds);

std::int64_t l2_floats() {
  static const std::int64_t kBytes = os::l2_cache_bytes();
  return (kBytes > 0 ? kBytes : std::int64_t{512} * 1024) / std::int64_t{sizeof(float)};
}

std::int64_t vector_lanes() { return HWY_DYNAMIC_DISPATCH(lanes)(); }

const char* simd_target() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

double saturate_multiply_add(std::int64_t rounds) {
  return HWY_DYNAMIC_DISPATCH(multiply_add_rounds)(rounds);
}

}  // namespace headwise::kernel
#endif
