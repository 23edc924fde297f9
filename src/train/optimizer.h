#pragma once

#include <torch/nn/module.h>

#include <vector>

#include "headwise/nn/projections.h"
#include "headwise/train/train_options.h"

namespace headwise::train {

/// Clipping, then fused AdamW, with Muon for the hidden matrices if the options choose it.
/// A step reads nothing on the host and keeps its state in fixed tensors, so a CUDA graph can
/// capture it.
class Optimizer {
 public:
  Optimizer(const torch::nn::Module& model, const std::vector<at::Tensor>& hidden_matrices,
            const TrainOptions& options);

  /// Sets the share of the full learning rates that the next steps use.
  void set_schedule(double share);
  /// Updates each parameter that has a gradient.
  void step();

  /// The tensors that hold its state, named after their parameters. They are not copies.
  StateDict state() const;

 private:
  struct Slot {
    std::string name;
    at::Tensor parameter;
    at::Tensor mean;      // of the gradients
    at::Tensor variance;  // AdamW only
    at::Tensor steps;     // AdamW only
    bool uses_muon() const { return !variance.defined(); }
  };

  using Slots = std::vector<const Slot*>;

  /// The slots that have a gradient, in parts that can be updated at the same time.
  std::vector<Slots> parts_to_update() const;
  static std::vector<at::Tensor> gradients_of(const Slots& slots);
  void step_adamw(const Slots& slots, bool matrices) const;
  void step_muon(const Slots& slots) const;

  TrainOptions options_;
  std::vector<Slot> slots_;
  at::Tensor adamw_rate_;
  at::Tensor muon_rate_;
};

/// `matrix` with its singular values all brought near 1, by five Newton-Schulz steps.
at::Tensor orthogonalize(const at::Tensor& matrix);

}  // namespace headwise::train
