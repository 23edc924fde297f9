#pragma once

#include <functional>

#include "headwise/train/trainer.h"
#include "train/optimizer.h"
#include "train/ranks/ranks.h"

namespace headwise::train {

/// One training step: forward, backward, the mean over ranks, clipping and update. It reads nothing
/// on the host and keeps its results in fixed tensors, so what the CPU runs is what a CUDA graph
/// captures.
class Step {
 public:
  /// `objective` must outlive it.
  Step(const Objective& objective, const TrainOptions& options, const RunOptions& run);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  /// Runs the step after `steps_done`, and returns its loss on the device.
  at::Tensor run(std::int64_t steps_done);

  at::Device device() const { return loss_.device(); }
  std::optional<at::ScalarType> autocast_type() const { return autocast_type_; }
  /// The model's parameters and buffers and the optimizer's state. They are not copies.
  StateDict state() const;

 private:
  void compute();

  const Objective& objective_;
  TrainOptions options_;
  std::shared_ptr<Ranks> ranks_ = Ranks::joined();
  std::optional<at::ScalarType> autocast_type_;
  Optimizer optimizer_;
  at::Tensor loss_;
  std::int64_t first_batch_ = 0;
  std::function<void()> launch_;
};

/// A module's parameters and buffers by name. They are not copies.
StateDict tensors_of(const torch::nn::Module& model);

}  // namespace headwise::train
