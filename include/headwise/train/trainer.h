// The training loop, for any module and any data. docs/training.md has an example.
#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headwise/recipe/train_options.h"

namespace headwise {

struct Evaluation {
  double loss = 0;
  std::optional<double> accuracy;
  /// Figures of your own. One called "f1" is `val_f1` in `metrics.jsonl`.
  std::map<std::string, double> metrics;
};

/// Parameters that train at another rate, or with another decay, than the options give.
struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  /// For whichever of AdamW and Muon updates them. The schedule scales it like the others.
  std::optional<double> learning_rate;
  /// Unlike the options' own, it also applies to vectors.
  std::optional<double> weight_decay;
};

/// Facts by name, such as "model.layers".
using Identity = std::map<std::string, std::string>;

/// What to train. Only `model` and `loss` are required.
struct Objective {
  /// Already on its device.
  std::shared_ptr<torch::nn::Module> model;
  /// The scalar loss of the run's `batch`-th batch. A run resumes exactly if this depends only
  /// on the model, that number and LibTorch's default generator, which is seeded for each step.
  std::function<at::Tensor(std::int64_t batch)> loss;
  /// How many targets `loss` has just averaged over, as a scalar on the model's device. Accumulated
  /// batches and ranks then count by their targets, and so act as one large batch. Without it they
  /// count equally.
  std::function<at::Tensor(std::int64_t batch)> targets;
  /// How many answers `loss` has just got right, and of how many: [2], on the model's device. They
  /// give the `accuracy` of each step.
  std::function<at::Tensor(std::int64_t batch)> answers;
  /// Runs before each step, even when that is a CUDA graph, so it can copy the step's data into
  /// tensors that `loss` reads. It returns a number for the step's tensor sizes, and each number
  /// gets its own graph.
  std::function<std::int64_t(std::int64_t steps_done)> begin_step;
  /// Under torchrun the ranks' losses and gradients are averaged. By default each rank has its own
  /// seed and its own numbers for `batch`. With this they all have those of one process, and `loss`
  /// takes its rank's share of the batch through a `ProcessGroup`.
  bool shares_batches = false;
  /// Scores a sample of the held-out data, or the whole of it. Runs in evaluation mode.
  std::function<Evaluation(bool whole)> evaluate;
  /// The parameters that Muon updates, if it is chosen. AdamW takes the rest.
  std::vector<at::Tensor> hidden_matrices;
  /// A parameter may be in one of them at most. Their rates may be lowered when the run resumes.
  std::vector<ParameterGroup> groups;
  /// Facts that must not have changed when the run is resumed.
  Identity identity;
  /// Gets a stored run's identity before that is compared with its `own`, and so can follow it.
  std::function<void(const Identity& stored, Identity& own)> on_resume;
  /// Writes the model for its users, at each checkpoint. The default writes its parameters and
  /// buffers to `model.safetensors`. A run that resumes calls it once more, to see whether the
  /// stored model was edited.
  std::function<void(const std::filesystem::path& directory)> export_model;
  /// The names of other files that `export_model` writes. A new run will not replace them.
  std::vector<std::string> exported_files;
};

/// An objective's `loss` or `evaluate` may throw this, to stop a run sooner than `on_step` can. The
/// last whole step is saved, and a resumed run does again what was cut short.
struct StopTraining : std::exception {};

struct RunOptions {
  /// Where metrics and checkpoints go. It is made if need be.
  std::filesystem::path directory;
  /// Continues the run in `directory`, or starts one if it has no checkpoint.
  bool resume = false;
  /// Steps between checkpoints; 0 saves only when the run ends or is stopped.
  std::int64_t save_every = 500;
  /// Steps between exports of the model to folders such as `directory`/snapshots/step-000100; 0 for
  /// none. Each comes with a checkpoint.
  std::int64_t snapshot_every = 0;
  /// Runs `loss` and `evaluate` under bfloat16 autocast. The weights keep their type.
  bool bfloat16 = false;
  /// Like `bfloat16`, but in float16 and with loss scaling: a step that overflows is skipped.
  bool float16 = false;
  /// Captures the step as a CUDA graph. `loss` then runs only for the first few steps, so it must
  /// draw its batch on the GPU or get it from `begin_step`. The run throws if it finds that the
  /// loss changes with the step's number or the CPU's generator, but it cannot find every case.
  bool cuda_graph = false;
  /// With `cuda_graph`, goes on without a graph where the run would otherwise throw for lack of
  /// one.
  bool graph_is_optional = false;
  /// Also exports the model to `directory`/best whenever the held-out sample has its best
  /// `best_metric`.
  bool keep_best = false;
  /// "loss", "accuracy", or one of the evaluation's own `metrics`.
  std::string best_metric = "loss";
  /// Only a metric of your own needs this. The best loss is the lowest, and accuracy the highest.
  std::optional<bool> higher_is_better;
  /// Facts to store in the checkpoint. Unlike the objective's `identity`, they may change.
  Identity notes;
  /// While it runs, Ctrl-C, SIGTERM, a hang-up or a closed pipe saves the last whole step and
  /// stops.
  bool stop_on_signals = false;
};

/// One line of `metrics.jsonl`.
struct StepReport {
  std::int64_t step = 0;  ///< Counted from 1.
  double loss = 0;        ///< Finite, except in a float16 step that was skipped.
  double seconds = 0;     ///< Training time so far, without evaluations and checkpoints.
  std::optional<Evaluation> evaluation;
  /// The options' own, as the schedule had it. Steps from before it was recorded lack it, and the
  /// next.
  std::optional<double> learning_rate;
  std::optional<double> grad_norm;  ///< Of all gradients, before clipping.
  std::optional<double> accuracy;   ///< With the objective's `answers`.
};

/// Under torchrun each process makes one, and together they train one model from the weights of
/// rank 0. That rank alone uses the directory. Every rank runs `evaluate` and `on_step`, and has
/// the same history; if any of them stops, all do.
class Trainer {
 public:
  /// Locks the directory, and restores its checkpoint if the run resumes. Throws c10::Error if
  /// another run is using it, if it holds a run and `resume` is not set, or if that run differs
  /// in more than its length, its evaluations, or a lower learning rate. It also throws if going on
  /// would overwrite a model that was edited.
  Trainer(Objective objective, const TrainOptions& options, const RunOptions& run);
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Trains until the last step, or until `on_step` returns false, and saves a checkpoint either
  /// way. Returns whether it finished. Throws c10::Error if the loss or a weight stops being
  /// finite, leaving the last good checkpoint. It also saves before the last evaluation, and before
  /// it passes on any other exception.
  ///
  /// Modules keep their modes, unless all are in evaluation mode: then those that are not frozen go
  /// into training mode. Parameters may be frozen and unfrozen between steps, but not replaced.
  bool run(const std::function<bool(const StepReport&)>& on_step = {});

  std::int64_t steps_done() const;
  /// Every step so far, those before a resume included.
  const std::vector<StepReport>& history() const;
  /// The length that the resumed run had been given, where `options.steps` changes it.
  std::optional<std::int64_t> earlier_steps() const;
  /// Why the run has given up the CUDA graph that it was asked for, if it has.
  std::optional<std::string> why_no_graph() const;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace headwise
