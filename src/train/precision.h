// The types that a run can compute in, and what float16 needs.
#pragma once

#include "headwise/train/trainer.h"

namespace headwise::train {

inline const std::map<std::string, c10::ScalarType> kTypes{{"float32", c10::kFloat},
                                                           {"float64", c10::kDouble},
                                                           {"bfloat16", c10::kBFloat16},
                                                           {"float16", c10::kHalf}};

inline std::string type_name(c10::ScalarType type) {
  return std::ranges::find(kTypes, type, [](const auto& entry) { return entry.second; })->first;
}

inline c10::ScalarType type_of(const RunOptions& run) {
  TORCH_CHECK(!run.bfloat16 || !run.float16,
              "headwise::Trainer: set bfloat16 or float16, not both");
  const c10::ScalarType unless_half = run.bfloat16 ? c10::kBFloat16 : c10::kFloat;
  return run.float16 ? c10::kHalf : unless_half;
}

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
