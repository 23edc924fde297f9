#pragma once

#include <functional>
#include <set>

#include "headwise/train/trainer.h"
#include "train/cuda_graph.h"
#include "train/optimizer.h"
#include "train/precision.h"
#include "train/ranks/ranks.h"

namespace headwise::train {

/// What the trainer throws when the loss or a weight stops being finite.
struct Divergence : c10::Error {
  using c10::Error::Error;
};

/// One training step: forward, backward, the mean over ranks, clipping and update. It reads nothing
/// on the host and keeps its results in fixed tensors, so what the CPU runs is what a CUDA graph
/// captures.
class Step {
 public:
  /// `objective` must outlive it.
  Step(const Objective& objective, const TrainOptions& options, const RunOptions& run);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  /// Runs the step after `steps_done`, and returns its figures on the device: the loss, the
  /// gradient's norm, the right answers and all answers.
  at::Tensor run(std::int64_t steps_done);
  /// Runs other `work` in the steps' type. If it runs out of memory beside a graph that is
  /// optional, the graph goes and `work` starts again.
  void between_steps(const std::function<void()>& work);

  at::Device device() const { return loss_.device(); }
  /// The model's parameters and buffers and the optimizer's state. They are not copies. Throws if
  /// the model no longer has the parameters that it began with.
  StateDict state() const;
  /// The state to fill from one that has these `names`. Other parameters may have been frozen then.
  StateDict state_like(const std::set<std::string>& names);
  /// False if an exception has left an update half done.
  bool is_whole() const { return is_whole_; }
  /// Null unless the run is in float16.
  LossScale* loss_scale() { return loss_scale_ ? &*loss_scale_ : nullptr; }
  std::optional<std::string> why_no_graph() const;

 private:
  /// The number that the objective gets for the run's `batch`-th batch on this rank.
  std::int64_t number_of(std::int64_t batch) const;
  at::Tensor loss_of(std::int64_t batch) const;
  void accumulate(std::int64_t steps_done);
  void reweigh(const at::Tensor& factor);
  /// What a graph would freeze: which parameters train, and each module's mode.
  std::vector<bool> switches() const;
  at::Tensor figures() const;
  void compute(std::int64_t steps_done);
  bool loss_depends_on_the_host(std::int64_t steps_done) const;

  const Objective& objective_;
  TrainOptions options_;
  std::shared_ptr<Ranks> ranks_ = Ranks::joined();
  std::optional<at::ScalarType> autocast_type_;
  Optimizer optimizer_;
  at::Tensor loss_;
  at::Tensor answers_ = loss_.new_zeros({2});
  std::optional<LossScale> loss_scale_;
  std::optional<CudaGraphs> graphs_;
  bool stops_on_signals_;
  std::vector<at::Tensor> parameters_ = objective_.model->parameters();
  std::vector<std::shared_ptr<torch::nn::Module>> modules_ =
      objective_.model->modules(/*include_self=*/false);
  std::vector<bool> switches_;
  bool loss_is_checked_ = false;
  bool is_whole_ = true;
};

/// A module's parameters and buffers by name. They are not copies.
StateDict tensors_of(const torch::nn::Module& model);

}  // namespace headwise::train
