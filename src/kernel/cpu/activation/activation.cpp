#include "kernel/cpu/activation/activation.h"

#include <cstdint>
#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu/activation/activation.cpp"
#include <hwy/foreach_target.h>  // includes this file again for each SIMD target

#include "kernel/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {
namespace {

struct Point {
  Vec value;
  Vec slope;
};

/// Like LibTorch's, it passes NaN on, and lets the gradient through there.
HWY_INLINE Point relu_at(Vec x) {
  const auto off = hn::Le(x, hn::Zero(kFloats));
  return {hn::IfThenZeroElse(off, x), hn::IfThenZeroElse(off, splat(1))};
}

HWY_INLINE Point squared_relu_at(Vec x) {
  const Vec relu = relu_at(x).value;
  return {hn::Mul(relu, relu), hn::Add(relu, relu)};
}

/// x Phi(x), with the slope Phi(x) + x phi(x). One exponential gives both the normal density phi
/// and the tail of its distribution Phi.
HWY_INLINE Point gelu_at(Vec x) {
  const Vec bell = exp_nonpositive(hn::Mul(hn::Mul(x, splat(-0.5F)), x));
  // Phi(-|x|) / bell as a polynomial in u. The fit moves Phi by less than 2e-8.
  const Vec u = hn::Div(splat(1), hn::MulAdd(hn::Abs(x), splat(0.25F), splat(1)));
  Vec fit = splat(-0.0953498795F);
  for (const float term :
       {0.358701176F, -0.298969677F, 0.312521019F, 0.0078498384F, 0.116975592F, 0.098271917F}) {
    fit = hn::MulAdd(fit, u, splat(term));
  }
  const Vec tail = hn::Mul(fit, hn::Mul(u, bell));
  const Vec distribution =
      hn::IfThenElse(hn::Lt(x, hn::Zero(kFloats)), tail, hn::Sub(splat(1), tail));
  const Vec density =
      hn::Mul(bell, splat(std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>));
  return {hn::Mul(x, distribution), hn::MulAdd(x, density, distribution)};
}

template <Point (*kCurve)(Vec)>
HWY_INLINE void follow(Activation activation, Range elements) {
  for_each_vector(elements.size(), [&](std::int64_t offset, std::int64_t n) HWY_ATTR {
    const std::int64_t i = elements.begin + offset;
    const auto [value, slope] = kCurve(load_first(activation.x + i, n));
    store_first(activation.grad_out == nullptr
                    ? value
                    : hn::Mul(load_first(activation.grad_out + i, n), slope),
                activation.out + i, n);
  });
}

void activate_range(const Activation& activation, Range elements) {
  switch (activation.curve) {
    case Curve::Relu:
      return follow<relu_at>(activation, elements);
    case Curve::SquaredRelu:
      return follow<squared_relu_at>(activation, elements);
    case Curve::Gelu:
      return follow<gelu_at>(activation, elements);
  }
}

}  // namespace
}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headwise::kernel {

HWY_EXPORT(activate_range);

void activate(const Activation& activation, Range elements) {
  HWY_DYNAMIC_DISPATCH(activate_range)(activation, elements);
}

}  // namespace headwise::kernel
#endif
