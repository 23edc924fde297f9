#include "kernel/cpu/norm/norm.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu/norm/norm.cpp"
#include <hwy/foreach_target.h>  // includes this file again for each SIMD target

#include "kernel/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {
namespace {

HWY_INLINE Moments moments_of(const RowNorm& norm, const float* x) {
  const double share = 1 / static_cast<double>(norm.width);  // each row's scalars round only once
  const auto mean_of = [&](float shift, const auto& add) HWY_ATTR {
    Vec sum = hn::Zero(kFloats);
    for_each_vector(norm.width, [&](std::int64_t c, std::int64_t n) HWY_ATTR {
      const Vec value = hn::Sub(load_first(x + c, n), splat(shift));
      sum = add(sum, n == kLanes ? value : hn::IfThenElseZero(hn::FirstN(kFloats, n), value));
    });
    return sum_of_lanes(sum) * share;
  };
  const auto add = [](Vec sum, Vec value) HWY_ATTR { return hn::Add(sum, value); };
  const auto add_square = [](Vec sum, Vec value) HWY_ATTR { return hn::MulAdd(value, value, sum); };
  // Measured from the first value, a large mean loses no digits, and equal values give exactly 0.
  const auto mean = static_cast<float>(norm.centers ? x[0] + mean_of(x[0], add) : 0);
  return {mean, static_cast<float>(1 / std::sqrt(mean_of(mean, add_square) + norm.epsilon))};
}

HWY_INLINE Vec normed(Vec x, Moments moments) {
  return hn::Mul(hn::Sub(x, splat(moments.mean)), splat(moments.scale));
}

void norm_forward_rows(RowNorm norm, NormForward pass, Range rows) {
  // A row's sums wait on one another, so each stage takes several rows, which do not.
  const float* x = pass.addend != nullptr ? pass.sum : pass.x;
  for (std::int64_t first = rows.begin; first < rows.end; first += kRowsAtOnce) {
    const Range these = rows.within({first, first + kRowsAtOnce});
    if (pass.addend != nullptr) {
      for_each_vector(these.size() * norm.width, [&](std::int64_t c, std::int64_t n) HWY_ATTR {
        const std::int64_t i = first * norm.width + c;
        store_first(hn::Add(load_first(pass.x + i, n), load_first(pass.addend + i, n)),
                    pass.sum + i, n);
      });
    }
    for (std::int64_t row = first; row < these.end; ++row) {
      norm.moments[row] = moments_of(norm, x + row * norm.width);
    }
    for (std::int64_t row = first; row < these.end; ++row) {
      const Moments moments = norm.moments[row];
      for_each_vector(norm.width, [&](std::int64_t c, std::int64_t n) HWY_ATTR {
        const std::int64_t i = row * norm.width + c;
        const Vec bias = pass.bias != nullptr ? load_first(pass.bias + c, n) : hn::Zero(kFloats);
        store_first(
            hn::MulAdd(normed(load_first(x + i, n), moments), load_first(norm.weight + c, n), bias),
            pass.out + i, n);
      });
    }
  }
}

/// With g = grad_out * weight and y the normed row, grad_x = scale * (g - mean(g) - y mean(g y)).
struct GradientMeans {
  float of_g = 0;
  float of_g_y = 0;
};

HWY_INLINE GradientMeans means_of(const RowNorm& norm, const NormBackward& pass, std::int64_t row) {
  const float share = 1 / static_cast<float>(norm.width);
  const Moments moments = norm.moments[row];
  Vec of_g = hn::Zero(kFloats);
  Vec of_g_y = hn::Zero(kFloats);
  for_each_vector(norm.width, [&](std::int64_t c, std::int64_t n) HWY_ATTR {
    const std::int64_t i = row * norm.width + c;
    const Vec g = hn::Mul(load_first(pass.grad_out + i, n), load_first(norm.weight + c, n));
    of_g = hn::Add(of_g, g);
    of_g_y = hn::MulAdd(g, normed(load_first(pass.x + i, n), moments), of_g_y);
  });
  return {norm.centers ? sum_of_lanes(of_g) * share : 0, sum_of_lanes(of_g_y) * share};
}

/// It adds to the gradients of the weight and the bias.
void norm_backward_rows(RowNorm norm, NormBackward pass, Range rows) {
  for (std::int64_t first = rows.begin; first < rows.end; first += kRowsAtOnce) {
    const Range these = rows.within({first, first + kRowsAtOnce});
    GradientMeans means[kRowsAtOnce];
    for (std::int64_t row = first; row < these.end; ++row) {
      means[row - first] = means_of(norm, pass, row);
    }
    for_each_vector(norm.width, [&](std::int64_t c, std::int64_t n) HWY_ATTR {
      const Vec weight = load_first(norm.weight + c, n);
      Vec of_weight = hn::Zero(kFloats);
      Vec of_bias = hn::Zero(kFloats);
      for (std::int64_t row = first; row < these.end; ++row) {
        const std::int64_t i = row * norm.width + c;
        const Moments moments = norm.moments[row];
        const Vec y = normed(load_first(pass.x + i, n), moments);
        const Vec grad = load_first(pass.grad_out + i, n);
        of_weight = hn::MulAdd(grad, y, of_weight);
        of_bias = hn::Add(of_bias, grad);
        const Vec centered = hn::Sub(hn::Mul(grad, weight), splat(means[row - first].of_g));
        const Vec across = hn::NegMulAdd(y, splat(means[row - first].of_g_y), centered);
        const Vec residual = pass.grad_residual != nullptr ? load_first(pass.grad_residual + i, n)
                                                           : hn::Zero(kFloats);
        store_first(hn::MulAdd(across, splat(moments.scale), residual), pass.grad_x + i, n);
      }
      add_first(of_weight, pass.grad_weight + c, n);
      add_first(of_bias, pass.grad_bias + c, n);
    });
  }
}

}  // namespace
}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headwise::kernel {

HWY_EXPORT(norm_forward_rows);
HWY_EXPORT(norm_backward_rows);

void normalize(const RowNorm& norm, const NormForward& pass, const Workers& workers) {
  share_rows(norm.rows, norm.width, workers,
             [&](Range rows) { HWY_DYNAMIC_DISPATCH(norm_forward_rows)(norm, pass, rows); });
}

void normalize(const RowNorm& norm, const NormBackward& pass, const Workers& workers) {
  const std::vector<float> sums =
      sum_over_rows(norm.rows, norm.width, 2 * norm.width, workers, [&](Range rows, float* own) {
        NormBackward part = pass;
        part.grad_weight = own;
        part.grad_bias = own + norm.width;
        HWY_DYNAMIC_DISPATCH(norm_backward_rows)(norm, part, rows);
      });
  std::copy_n(sums.data(), norm.width, pass.grad_weight);
  std::copy_n(sums.data() + norm.width, norm.width, pass.grad_bias);
}

}  // namespace headwise::kernel
#endif
