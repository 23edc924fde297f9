#include "train/precision.h"

#include <ATen/ATen.h>

namespace headwise::train {

LossScale::LossScale(at::Device device)
    : scale_(at::empty({}, at::device(device).dtype(at::kFloat))),
      clean_steps_(at::empty({}, at::device(device).dtype(at::kInt))) {
  restore({});
}

at::Tensor LossScale::unscale(std::vector<at::Tensor> gradients, const at::Tensor& loss) {
  constexpr std::int64_t kCleanStepsToDouble = 500;
  at::Tensor overflowed = at::zeros_like(scale_);
  gradients.push_back(loss.clone());
  at::_amp_foreach_non_finite_check_and_unscale_(gradients, overflowed, scale_.reciprocal());
  at::_amp_update_scale_(scale_, clean_steps_, overflowed, /*scale_growth_factor=*/2,
                         /*scale_backoff_factor=*/0.5, kCleanStepsToDouble);
  return overflowed;
}

LossScale::State LossScale::state() const {
  return {scale_.item<double>(), clean_steps_.item<std::int64_t>()};
}

void LossScale::restore(const State& state) {
  scale_.fill_(state.scale);
  clean_steps_.fill_(state.clean_steps);
}

}  // namespace headwise::train
