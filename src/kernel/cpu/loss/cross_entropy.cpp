#include "kernel/cpu/loss/cross_entropy.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu/loss/cross_entropy.cpp"
#include <hwy/foreach_target.h>  // includes this file again for each SIMD target

#include "kernel/cpu/simd/copy-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {
namespace {

HWY_INLINE Vec logits_at(const float* from, std::int64_t count) {
  return hn::IfThenElse(hn::FirstN(kFloats, count), load_first(from, count), splat(kHidden));
}

/// The loss of one row. If there is a `gradient`, it gets factor * (softmax - one-hot target).
float row_loss(const float* logits, std::int64_t classes, std::int64_t target, float factor,
               float* gradient) {
  Vec max = splat(kHidden);
  for_each_vector(classes, [&](std::int64_t c, std::int64_t n)
                               HWY_ATTR { max = hn::Max(max, logits_at(logits + c, n)); });
  max = hn::MaxOfLanes(kFloats, max);
  constexpr std::int64_t kRun = 64 * kLanes;  // a longer sum in float32 would lose digits
  double total = 0;
  for (std::int64_t first = 0; first < classes; first += kRun) {
    Vec sums = hn::Zero(kFloats);
    for_each_vector(std::min(kRun, classes - first), [&](std::int64_t c, std::int64_t n) HWY_ATTR {
      const Vec weight = exp_nonpositive(hn::Sub(logits_at(logits + first + c, n), max));
      sums = hn::Add(sums, weight);
      if (gradient != nullptr) {
        store_first(weight, gradient + first + c, n);
      }
    });
    total += sum_of_lanes(sums);
  }
  const auto sum = static_cast<float>(total);
  if (gradient != nullptr) {
    write_row(gradient, classes, gradient, Write::Set, factor / sum);
    gradient[target] -= factor;
  }
  return std::log(sum) - (logits[target] - hn::GetLane(max));
}

}  // namespace
}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headwise::kernel {

HWY_EXPORT(row_loss);

double summed_loss(const CrossEntropy& loss, const Workers& workers) {
  std::vector<float> losses(loss.rows);
  share_rows(loss.rows, loss.classes, workers, [&](Range rows) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      if (loss.targets[row] >= 0) {
        losses[row] = HWY_DYNAMIC_DISPATCH(row_loss)(loss.logits + row * loss.classes, loss.classes,
                                                     loss.targets[row], 0, nullptr);
      }
    }
  });
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

void loss_gradient(const CrossEntropy& loss, float factor, float* gradient,
                   const Workers& workers) {
  share_rows(loss.rows, loss.classes, workers, [&](Range rows) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const std::int64_t first = row * loss.classes;
      if (loss.targets[row] >= 0) {
        HWY_DYNAMIC_DISPATCH(row_loss)(loss.logits + first, loss.classes, loss.targets[row], factor,
                                       gradient + first);
      } else {
        std::fill_n(gradient + first, loss.classes, 0.0F);
      }
    }
  });
}

}  // namespace headwise::kernel
#endif
