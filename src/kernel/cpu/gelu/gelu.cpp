// GELU, x Phi(x), and its derivative, Phi(x) + x phi(x). One exponential gives both the normal
// density phi and the tail of its distribution Phi.
#include "kernel/cpu/gelu/gelu.h"

#include <algorithm>
#include <cstdint>
#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu/gelu/gelu.cpp"
#include <hwy/foreach_target.h>  // includes this file again for each SIMD target

#include "kernel/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {
namespace {

struct Normal {
  Vec distribution;
  Vec density;
};

HWY_INLINE Normal normal_at(Vec x) {
  const Vec bell = exp_nonpositive(hn::Mul(hn::Mul(x, splat(-0.5F)), x));
  // Phi(-|x|) / bell as a polynomial in u. The fit moves Phi by less than 2e-8.
  const Vec u = hn::Div(splat(1), hn::MulAdd(hn::Abs(x), splat(0.25F), splat(1)));
  Vec fit = splat(-0.0953498795F);
  for (const float term :
       {0.358701176F, -0.298969677F, 0.312521019F, 0.0078498384F, 0.116975592F, 0.098271917F}) {
    fit = hn::MulAdd(fit, u, splat(term));
  }
  const Vec tail = hn::Mul(fit, hn::Mul(u, bell));
  return {hn::IfThenElse(hn::Lt(x, hn::Zero(kFloats)), tail, hn::Sub(splat(1), tail)),
          hn::Mul(bell, splat(std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>))};
}

/// `count` is whole vectors.
HWY_NOINLINE void gelu_of_vectors(const float* x, const float* grad_out, float* out,
                                  std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const Vec value = load(x + i);
    const auto [distribution, density] = normal_at(value);
    store(grad_out == nullptr
              ? hn::Mul(value, distribution)
              : hn::Mul(load(grad_out + i), hn::MulAdd(value, density, distribution)),
          out + i);
  }
}

void gelu_range(const Gelu& gelu, Range range) {
  const bool backward = gelu.grad_out != nullptr;
  const std::int64_t rest = range.size() % kLanes;
  const std::int64_t last = range.end - rest;
  gelu_of_vectors(gelu.x + range.begin, backward ? gelu.grad_out + range.begin : nullptr,
                  gelu.out + range.begin, last - range.begin);

  float x[kLanes] = {};
  float grad_out[kLanes] = {};
  std::copy_n(gelu.x + last, rest, x);
  if (backward) {
    std::copy_n(gelu.grad_out + last, rest, grad_out);
  }
  gelu_of_vectors(x, backward ? grad_out : nullptr, x, kLanes);
  std::copy_n(x, rest, gelu.out + last);
}

}  // namespace
}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headwise::kernel {

HWY_EXPORT(gelu_range);

void gelu(const Gelu& gelu, const Workers& workers) {
  constexpr std::int64_t kPerTask = 1 << 14;
  workers.run(divide_up(gelu.count, kPerTask), [&](std::int64_t task) {
    HWY_DYNAMIC_DISPATCH(gelu_range)(gelu, nth_range(task, kPerTask, gelu.count));
  });
}

}  // namespace headwise::kernel
#endif
