#pragma once

#include <torch/nn/module.h>

#include <vector>

#include "headwise/nn/projections.h"
#include "headwise/train/trainer.h"

namespace headwise::train {

/// Clipping, then fused AdamW, with Muon for the hidden matrices if the options choose it.
/// A step reads nothing on the host and keeps its state in fixed tensors, so a CUDA graph can
/// capture it.
class Optimizer {
 public:
  Optimizer(const torch::nn::Module& model, const std::vector<at::Tensor>& hidden_matrices,
            const TrainOptions& options, const std::vector<ParameterGroup>& groups = {});

  /// Sets the share of the full learning rates that the next steps use.
  void set_schedule(double share);
  /// Updates each parameter that has a gradient. Where the float32 scalar `skipped` is 1, no
  /// parameter or state changes.
  void step(const at::Tensor& skipped = {});

  /// That of the last step, before clipping. It is a float32 scalar, which each step overwrites.
  const at::Tensor& gradient_norm() const { return gradient_norm_; }
  /// A tied weight's comes once.
  std::vector<at::Tensor> gradients() const;

  /// A parameter has no state until it is first trained. This gives it to those that now require a
  /// gradient, and to those that `is_stored` picks by the name of their mean.
  void make_state(const std::function<bool(const std::string&)>& is_stored = {});
  /// The tensors that hold its state, named after their parameters. They are not copies.
  StateDict state() const;

 private:
  struct Slot {
    std::string name;
    at::Tensor parameter;
    bool uses_muon = false;
    at::Tensor mean;      // of the gradients
    at::Tensor variance;  // AdamW only
    at::Tensor steps;     // AdamW only
    /// Muon takes the heads of per-head attention as the one matrix that they are in the fused
    /// form, so that both forms learn alike. Those share this number, and are neighbours in
    /// `slots_`.
    std::size_t matrix = 0;
    std::size_t group = 0;

    bool continues(const std::vector<const Slot*>& before) const {
      return !before.empty() && before.back()->matrix == matrix;
    }
  };

  struct Group {
    ParameterGroup own;
    at::Tensor adamw_rate;  // as the schedule has them now
    at::Tensor muon_rate;
  };

  void assign_groups(const std::vector<ParameterGroup>& groups);

  using Slots = std::vector<const Slot*>;

  /// The slots that have a gradient, in parts that can be updated at the same time.
  std::vector<Slots> parts_to_update() const;
  static std::vector<at::Tensor> gradients_of(const Slots& slots);
  void step_adamw(const Slots& slots, const Group& group, bool matrices,
                  const at::Tensor& skipped) const;
  void step_muon(const Slots& slots, const Group& group, const at::Tensor& skipped) const;

  TrainOptions options_;
  std::vector<Slot> slots_;
  at::Tensor gradient_norm_;
  std::vector<Group> groups_;  // the first has the parameters that are in no other
};

/// `matrix` with its singular values all brought near 1, by five Newton-Schulz steps.
at::Tensor orthogonalize(const at::Tensor& matrix);

}  // namespace headwise::train
