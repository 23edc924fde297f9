#include "headwise/train/trainer.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>

#include <chrono>
#include <cmath>

#include "headwise/io/safetensors.h"
#include "nn/evaluation_mode.h"
#include "train/best_model.h"
#include "train/checkpoint.h"
#include "train/divergence.h"
#include "train/fields.h"
#include "train/metrics.h"
#include "train/step.h"

namespace headwise {
namespace {

/// A GPU runs this many steps before the host waits to read their losses.
constexpr std::int64_t kGpuStepsPerRead = 20;

/// `objective`, checked, with its default export and the options in its identity.
Objective completed(Objective objective, TrainOptions options, const RunOptions& run) {
  TORCH_CHECK(objective.model && objective.loss,
              "headwise::Trainer: the objective needs a model and a loss");
  TORCH_CHECK(run.save_every >= 0, "save_every must be 0 or more, but is ", run.save_every);
  TORCH_CHECK(objective.evaluate || !run.keep_best,
              "headwise::Trainer: keep_best needs the objective's evaluate");
  options.check();
  train::for_each_field(options, [&](const char* name, auto value, const auto&... words) {
    io::Json json = value;
    ((json = words.at(static_cast<std::size_t>(value))), ...);
    objective.identity.emplace(c10::str("train.", name), json.dump());
  });
  for (const char* may_change : {"train.steps", "train.eval_every", "train.eval_sequences"}) {
    objective.identity.erase(may_change);
  }
  if (!objective.export_model) {
    objective.export_model = [model = objective.model](const std::filesystem::path& directory) {
      save_safetensors(directory / train::kWeightsFile, train::tensors_of(*model));
    };
  }
  return objective;
}

/// What every rank must have been given.
train::RunDirectory::Identity facts_of(const Objective& objective, const TrainOptions& options,
                                       const RunOptions& run, at::Device device) {
  train::RunDirectory::Identity facts = objective.identity;
  facts.insert({{"train.steps", c10::str(options.steps)},
                {"train.eval_every", c10::str(options.eval_every)},
                {"train.eval_sequences", c10::str(options.eval_sequences)},
                {"evaluating", objective.evaluate ? "on" : "off"},
                {"keep_best", run.keep_best ? "on" : "off"},
                {"bfloat16", run.bfloat16 ? "on" : "off"},
                {"float16", run.float16 ? "on" : "off"},
                {"the device", c10::str(device.type())}});
  return facts;
}

}  // namespace

class Trainer::Loop {
 public:
  Loop(Objective objective, const TrainOptions& options, const RunOptions& run)
      : objective_(completed(std::move(objective), options, run)),
        options_(options),
        run_(run),
        step_(objective_, options, run),
        saved_{.planned_steps = options.steps} {
    const c10::DeviceGuard on_device(step_.device());
    if (ranks_->count() > 1) {
      ranks_->check_same(facts_of(objective_, options, run, step_.device()));
    }
    if (ranks_->rank() == 0) {
      open_directory();
    }
    follow_rank_0();
    progress_ = {saved_.step, options.steps, saved_.seconds, saved_.loss_scale};
    if (train::LossScale* scale = step_.loss_scale()) {
      scale->restore(saved_.loss_scale);
    }
    earlier_steps_ = saved_.planned_steps;
  }

  bool run(const std::function<bool(const StepReport&)>& on_step) {
    const c10::DeviceGuard on_device(step_.device());
    const at::AutoGradMode grad_mode(true);
    objective_.model->train();
    is_cut_short_ = false;
    bool go_on = true;
    const auto record = [&](StepReport report) {
      if (lacks_evaluation(report)) {
        add_evaluation(report);
      }
      metrics_.add(report);
      go_on = (!on_step || on_step(report)) && go_on;
    };
    if (!history().empty() && lacks_evaluation(history().back())) {
      record(history().back());
    }
    while (go_on && !is_cut_short_ && !finished()) {
      std::ranges::for_each(run_steps(steps_until_a_pause()), record);
      if (go_on && !is_cut_short_ && !finished() && is_due(run_.save_every)) {
        save();
      }
    }
    if (!is_cut_short_ && !finished()) {
      ranks_->announce_stop();
    }
    save();
    if (directory_) {
      io::write_atomically(directory_->path() / train::kChartFile, metrics_.chart());
    }
    ranks_->broadcast(objective_.model->buffers());  // which also waits for that save
    return finished() && !is_cut_short_;
  }

  std::int64_t steps_done() const { return progress_.step; }
  const std::vector<StepReport>& history() const { return metrics_.history(); }
  std::optional<std::int64_t> earlier_steps() const {
    return earlier_steps_ == options_.steps ? std::nullopt : std::optional(earlier_steps_);
  }
  std::optional<std::string> why_no_graph() const { return step_.why_no_graph(); }

 private:
  void open_directory() {
    const train::RunDirectory& directory =
        directory_.emplace(run_.directory, run_.resume, objective_.exported_files);
    saved_ = directory.restore(step_.state(), objective_.identity, options_.steps).value_or(saved_);
    TORCH_CHECK(saved_.step <= options_.steps, "cannot resume the run in ",
                directory.path().string(), ": it has done ", saved_.step,
                " steps, but train.steps is now ", options_.steps);
    if (saved_.step > 0) {
      train::check_finite(*objective_.model, directory.path() / train::kCheckpointFile);
    }
    if (run_.keep_best) {
      best_.emplace(directory.path(), /*resumes=*/saved_.step > 0);
    }
    metrics_ = {directory.path() / train::kMetricsFile, saved_.step};
  }

  /// Gives the other ranks all that rank 0 starts from.
  void follow_rank_0() {
    std::vector<at::Tensor> state{at::from_blob(&saved_.step, 1, at::kLong),
                                  at::from_blob(&saved_.planned_steps, 1, at::kLong),
                                  at::from_blob(&saved_.seconds, 1, at::kDouble),
                                  at::from_blob(&saved_.loss_scale.scale, 1, at::kDouble),
                                  at::from_blob(&saved_.loss_scale.clean_steps, 1, at::kLong)};
    for (const auto& named : step_.state()) {
      state.push_back(named.second);
    }
    ranks_->broadcast(state);
    const std::string lines = ranks_->gather(metrics_.lines())[0];
    if (!directory_) {
      metrics_ = train::Metrics(lines);
    }
  }

  bool finished() const { return progress_.step == options_.steps; }
  bool is_due(std::int64_t every) const { return every > 0 && progress_.step % every == 0; }

  std::int64_t steps_until_a_pause() const {
    std::int64_t steps = options_.steps - progress_.step;
    for (const std::int64_t every :
         {options_.eval_every, run_.save_every, step_.device().is_cpu() ? 1 : kGpuStepsPerRead}) {
      steps = every > 0 ? std::min(steps, every - progress_.step % every) : steps;
    }
    return steps;
  }

  /// Runs the steps back to back, and shares their time out equally.
  std::vector<StepReport> run_steps(std::int64_t count) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<at::Tensor> on_device;
    is_cut_short_ = !ranks_->unless_stopped([&] {
      while (std::ssize(on_device) < count) {
        on_device.push_back(step_.run(progress_.step + std::ssize(on_device)));
      }
    });
    count = std::ssize(on_device);
    if (count == 0) {
      return {};
    }
    const at::Tensor losses = at::stack(on_device).cpu();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

    std::vector<StepReport> reports;
    for (std::int64_t i = 0; i < count; ++i) {
      ++progress_.step;
      progress_.seconds += elapsed.count() / static_cast<double>(count);
      reports.push_back({progress_.step, losses[i].item<double>(), progress_.seconds});
      require_finite(run_.float16 || std::isfinite(reports.back().loss), "the loss");
    }
    if (const train::LossScale* scale = step_.loss_scale()) {  // it falls with each skipped step
      progress_.loss_scale = scale->state();
      require_finite(progress_.loss_scale.scale >= 1, "even unscaled, the loss or a gradient");
    }
    return reports;
  }

  bool lacks_evaluation(const StepReport& report) const {
    return objective_.evaluate && !report.evaluation && report.step == progress_.step &&
           (finished() || is_due(options_.eval_every));
  }

  void add_evaluation(StepReport& report) {
    is_cut_short_ = !ranks_->unless_stopped([&] {
      std::optional<Evaluation> sample;
      if (!finished() || run_.keep_best) {
        sample = evaluate(/*whole=*/false);
      }
      if (best_ && sample) {  // only losses of the same sample can be compared
        best_->consider(objective_, progress_.step, sample->loss);
      }
      if (finished()) {  // the whole may take long
        metrics_.add(report);
        save();
      }
      report.evaluation = finished() ? evaluate(/*whole=*/true) : sample;
    });
  }

  Evaluation evaluate(bool whole) {
    const nn::EvaluationMode evaluating(*objective_.model);
    ranks_->broadcast(objective_.model->buffers());
    Evaluation evaluation;
    step_.between_steps([&] { evaluation = objective_.evaluate(whole); });
    std::array figures{evaluation.loss, evaluation.accuracy.value_or(NAN)};
    ranks_->broadcast({at::from_blob(figures.data(), std::ssize(figures), at::kDouble)});
    evaluation = {figures[0], std::isnan(figures[1]) ? std::nullopt : std::optional(figures[1])};
    require_finite(std::isfinite(evaluation.loss), "the held-out loss");
    return evaluation;
  }

  void save() {
    for (const auto& parameter : objective_.model->named_parameters()) {
      require_finite(parameter->isfinite().all().item<bool>(), parameter.key());
    }
    if (directory_) {
      metrics_.sync();
      directory_->save(step_.state(), progress_, objective_.identity, run_.notes);
      objective_.export_model(directory_->path());
    }
    saved_ = progress_;
  }

  void require_finite(bool finite, const std::string& what) const {
    if (finite) {
      return;
    }
    throw train::Divergence(
        {__func__, __FILE__, __LINE__},
        c10::str(what, " is not finite at step ", progress_.step, "; try a lower learning rate",
                 run_.float16 ? ", or float32 in place of float16. " : ". ",
                 saved_.step > 0 ? c10::str("The checkpoint of step ", saved_.step, " is kept.")
                                 : "No checkpoint had been saved yet."));
  }

  Objective objective_;
  TrainOptions options_;
  RunOptions run_;
  std::shared_ptr<train::Ranks> ranks_ = train::Ranks::joined();
  train::Step step_;
  std::optional<train::RunDirectory> directory_;  // on rank 0 alone, like `best_`
  train::Progress saved_;
  train::Progress progress_;
  std::int64_t earlier_steps_ = 0;
  std::optional<train::BestModel> best_;
  train::Metrics metrics_{""};
  bool is_cut_short_ = false;
};

Trainer::Trainer(Objective objective, const TrainOptions& options, const RunOptions& run)
    : loop_(std::make_unique<Loop>(std::move(objective), options, run)) {}

Trainer::~Trainer() = default;

bool Trainer::run(const std::function<bool(const StepReport&)>& on_step) {
  return loop_->run(on_step);
}

std::int64_t Trainer::steps_done() const { return loop_->steps_done(); }

const std::vector<StepReport>& Trainer::history() const { return loop_->history(); }

std::optional<std::int64_t> Trainer::earlier_steps() const { return loop_->earlier_steps(); }

std::optional<std::string> Trainer::why_no_graph() const { return loop_->why_no_graph(); }

}  // namespace headwise
