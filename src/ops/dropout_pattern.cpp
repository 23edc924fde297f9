#include "ops/dropout_pattern.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "kernel/dropout.h"

namespace headwise::ops {
namespace {

using kernel::Dropout;

/// int64 stands in for uint64, so a shift must clear the bits that the sign fills in.
at::Tensor shift_right(const at::Tensor& x, int bits) {
  return x.bitwise_right_shift(bits) & static_cast<std::int64_t>(UINT64_MAX >> bits);
}

at::Tensor dropout_codes(const at::Tensor& seed, const at::Tensor& counters) {
  at::Tensor x = seed + counters * static_cast<std::int64_t>(Dropout::kCounterStep);
  x = (x ^ shift_right(x, 30)) * static_cast<std::int64_t>(Dropout::kFirstCodeFactor);
  x = (x ^ shift_right(x, 27)) * static_cast<std::int64_t>(Dropout::kSecondCodeFactor);
  return shift_right(x, 32).to(at::kInt);
}

at::Tensor draw_seeds(at::IntArrayRef sizes, at::Device device) {
  return at::empty(sizes, at::device(device).dtype(at::kLong)).random_();
}

thread_local SeedPool* innermost_pool = nullptr;

}  // namespace

at::Tensor draw_seed(at::Device device) {
  return innermost_pool != nullptr && device.is_cuda() ? innermost_pool->next(device)
                                                       : draw_seeds({}, device);
}

SeedPool::SeedPool() : outer_(std::exchange(innermost_pool, this)) {}

SeedPool::~SeedPool() { innermost_pool = outer_; }

at::Tensor SeedPool::next(at::Device gpu) {
  constexpr std::int64_t kAtOnce = 64;
  if (used_ % kAtOnce == 0 || seeds_.device() != gpu) {
    seeds_ = draw_seeds({kAtOnce}, gpu);
  }
  return seeds_[used_++ % kAtOnce];
}

at::Tensor dropped_elements(const at::Tensor& seed, double rate, const at::Tensor& rows,
                            const at::Tensor& columns) {
  // int32 stands in for uint32.
  at::Tensor x = dropout_codes(seed, 2 * rows).unsqueeze(-1) ^ dropout_codes(seed, 2 * columns + 1);
  x *= std::int64_t{Dropout::kFirstFactor};
  x = x ^ (x.bitwise_right_shift(Dropout::kShift) & std::int64_t{UINT32_MAX >> Dropout::kShift});
  x *= std::int64_t{Dropout::kSecondFactor};
  return x < Dropout{.rate = rate}.threshold();
}

}  // namespace headwise::ops
