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

bool pair_products() { return has_pair_products(); }

template <class From>
double rounds_of(std::int64_t rounds) {
  Vec sums[kAccumulators];
#pragma GCC unroll 24
  for (int i = 0; i < kAccumulators; ++i) {
    sums[i] = splat(static_cast<float>(i));
  }
  for (std::int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Vec& sum : sums) {
      sum = multiply_add<From>(sum, hn::Zero(kFloats), sum);
    }
  }
  Vec total = hn::Zero(kFloats);
#pragma GCC unroll 24
  for (const Vec& sum : sums) {
    total = hn::Add(total, sum);
  }
  // The sums stay as they were, so this counts them and keeps the loop from being dropped.
  const double accumulators = 2 * hn::GetLane(total) / (kAccumulators - 1);
  return 2 * kLanes * accumulators * static_cast<double>(rounds);
}

double multiply_add_rounds(std::int64_t rounds, bool in_pairs) {
  return in_pairs && has_pair_products() ? 2 * rounds_of<InPairs>(rounds)
                                         : rounds_of<FromFloat32>(rounds);
}

std::uint32_t or_of_words(const std::uint32_t* words, std::int64_t count) {
  auto all = hn::Zero(kWords);
#pragma GCC unroll 4
  for (std::int64_t i = 0; i + kLanes <= count; i += kLanes) {
    all = hn::Or(all, hn::LoadU(kWords, words + i));
  }
  return hn::GetLane(hn::MaxOfLanes(kWords, all));
}

}  // namespace
}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headwise::kernel {

HWY_EXPORT(target_name);
HWY_EXPORT(lanes);
HWY_EXPORT(pair_products);
HWY_EXPORT(multiply_add_rounds);
HWY_EXPORT(or_of_words);

std::int64_t l2_floats() {
  static const std::int64_t kBytes = os::l2_cache_bytes();
  return (kBytes > 0 ? kBytes : std::int64_t{512} * 1024) / std::int64_t{sizeof(float)};
}

std::int64_t vector_lanes() { return HWY_DYNAMIC_DISPATCH(lanes)(); }

bool has_bfloat16_products() { return HWY_DYNAMIC_DISPATCH(pair_products)(); }

const char* simd_target() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

double saturate_multiply_add(std::int64_t rounds, bool in_pairs) {
  return HWY_DYNAMIC_DISPATCH(multiply_add_rounds)(rounds, in_pairs);
}

std::uint32_t saturate_memory(const void* first, std::int64_t bytes) {
  return HWY_DYNAMIC_DISPATCH(or_of_words)(static_cast<const std::uint32_t*>(first), bytes / 4);
}

}  // namespace headwise::kernel
#endif
