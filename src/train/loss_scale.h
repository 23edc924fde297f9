#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace headwise::train {

/// float16 loses small gradients, so the loss is multiplied by a scale before the backward pass. A
/// step that overflows is skipped and halves the scale, and a run of steps that do not doubles it.
/// All of this stays on the device, so a CUDA graph can capture it.
class LossScale {
 public:
  struct State {
    double scale = 4096;           // low enough that the first steps rarely overflow
    std::int64_t clean_steps = 0;  // at this scale
  };

  explicit LossScale(at::Device device);

  at::Tensor scaled(const at::Tensor& loss) const { return loss * scale_; }
  /// Divides `gradients` by the scale, and moves it for the next step. Returns a float32 scalar,
  /// which is 1 if they or the `loss` are not finite, and else 0.
  at::Tensor unscale(std::vector<at::Tensor> gradients, const at::Tensor& loss);

  /// This waits for the device.
  State state() const;
  void restore(const State& state);

 private:
  at::Tensor scale_;
  at::Tensor clean_steps_;
};

}  // namespace headwise::train
