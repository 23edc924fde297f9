#pragma once

#include <functional>

#include "headwise/train/trainer.h"
#include "train/cuda_graph.h"
#include "train/loss_scale.h"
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
  /// Runs other `work` in the steps' type. If it runs out of memory beside a graph that is
  /// optional, the graph goes and `work` starts again.
  void between_steps(const std::function<void()>& work);

  at::Device device() const { return loss_.device(); }
  /// The model's parameters and buffers and the optimizer's state. They are not copies.
  StateDict state() const;
  /// Null unless the run is in float16.
  LossScale* loss_scale() { return loss_scale_ ? &*loss_scale_ : nullptr; }
  std::optional<std::string> why_no_graph() const;

 private:
  at::Tensor loss_of(std::int64_t batch) const;
  void compute(std::int64_t steps_done);
  bool loss_depends_on_the_host(std::int64_t steps_done) const;

  const Objective& objective_;
  TrainOptions options_;
  std::shared_ptr<Ranks> ranks_ = Ranks::joined();
  std::optional<at::ScalarType> autocast_type_;
  Optimizer optimizer_;
  at::Tensor loss_;
  std::optional<LossScale> loss_scale_;
  std::optional<CudaGraphs> graphs_;
  bool loss_is_checked_ = false;
};

/// What `loss` and `evaluate` compute in, if not in the weights' own type.
std::optional<at::ScalarType> autocast_type(const RunOptions& run);

/// A module's parameters and buffers by name. They are not copies.
StateDict tensors_of(const torch::nn::Module& model);

}  // namespace headwise::train
