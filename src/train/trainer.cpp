#include "headwise/train/trainer.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <chrono>
#include <cmath>
#include <deque>
#include <ranges>

#include "nn/evaluation_mode.h"
#include "os/process.h"
#include "recipe/fields.h"
#include "train/checkpoint.h"
#include "train/curves.h"
#include "train/exported_model.h"
#include "train/metrics.h"
#include "train/step.h"

namespace headwise {
namespace {

/// A GPU runs this many steps before the host waits to read their losses.
constexpr std::int64_t kGpuStepsPerRead = 20;

using Clock = std::chrono::steady_clock;
constexpr std::chrono::seconds kBetweenCharts{2};

Identity identity_of_groups(const Objective& objective) {
  Identity identity{{train::kGroupKey, std::to_string(objective.groups.size())}};
  const auto shown = [](const std::optional<double>& x) {
    return (x ? io::Json(*x) : io::Json()).dump();
  };
  const auto parameters = objective.model->named_parameters();
  for (std::size_t i = 0; i < objective.groups.size(); ++i) {
    const ParameterGroup& group = objective.groups[i];
    const std::string key = c10::str(train::kGroupKey, ".", i, ".");
    std::string names;
    for (const auto& named : parameters) {
      const auto is_it = [&](const at::Tensor& x) { return x.is_same(*named); };
      names += std::ranges::any_of(group.parameters, is_it) ? named.key() + ' ' : "";
    }
    identity[key + "parameters"] = "those with the checksum " + c10::sha1(names).str().substr(0, 8);
    identity[key + "learning_rate"] = shown(group.learning_rate);
    identity[key + "weight_decay"] = shown(group.weight_decay);
  }
  return identity;
}

/// The figure that chooses the best model.
double figure_in(const Evaluation& evaluation, const std::string& name) {
  const nlohmann::ordered_json all = train::as_json(evaluation);
  TORCH_CHECK(all.contains(train::kHeldOut + name), "headwise::Trainer: best_metric is ", name,
              ", but the evaluation has only ", all.dump());
  return all[train::kHeldOut + name];
}

/// `objective`, checked, with its default export and the options in its identity.
Objective completed(Objective objective, const TrainOptions& options, const RunOptions& run) {
  TORCH_CHECK(objective.model && objective.loss,
              "headwise::Trainer: the objective needs a model and a loss");
  TORCH_CHECK(run.save_every >= 0, "save_every must be 0 or more, but is ", run.save_every);
  TORCH_CHECK(run.snapshot_every >= 0, "snapshot_every must be 0 or more, but is ",
              run.snapshot_every);
  TORCH_CHECK(objective.evaluate || !run.keep_best,
              "headwise::Trainer: keep_best needs the objective's evaluate");
  const bool is_own = run.best_metric != "loss" && run.best_metric != "accuracy";
  TORCH_CHECK(run.keep_best || (run.best_metric == "loss" && !run.higher_is_better),
              "headwise::Trainer: best_metric and higher_is_better need keep_best");
  TORCH_CHECK(run.higher_is_better || !is_own,
              "headwise::Trainer: set higher_is_better for the metric ", run.best_metric);
  options.check();
  objective.identity.merge(identity_of_groups(objective));
  objective.identity.merge(recipe::fields_of({.train = options}, "train."));
  for (const char* may_change : {"train.steps", "train.eval_every", "train.eval_sequences"}) {
    objective.identity.erase(may_change);
  }
  if (!objective.export_model) {
    objective.export_model = [model = objective.model](const std::filesystem::path& directory) {
      train::export_tensors(*model, directory);
    };
  }
  return objective;
}

/// What every rank must have been given.
Identity facts_of(const Objective& objective, const TrainOptions& options, const RunOptions& run,
                  at::Device device) {
  Identity facts = objective.identity;
  facts.merge(recipe::fields_of({.train = options}, "train."));
  facts.insert({{"evaluating", objective.evaluate ? "on" : "off"},
                {"keep_best", run.keep_best ? "by " + run.best_metric : "off"},
                {"the type", train::type_name(train::type_of(run))},
                {"the device", c10::str(device.type())}});
  return facts;
}

/// A model that is wholly in evaluation mode has just been loaded or scored. Any other is as its
/// user wants it.
void leave_evaluation_mode(torch::nn::Module& model) {
  const auto modules = model.modules(/*include_self=*/false);
  if (model.is_training() || std::ranges::any_of(modules, &torch::nn::Module::is_training)) {
    return;
  }
  model.train();
  for (const auto& module : modules) {
    const std::vector<at::Tensor> parameters = module->parameters();
    if (!parameters.empty() && std::ranges::none_of(parameters, &at::Tensor::requires_grad)) {
      module->eval();
    }
  }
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
    show_objective_the_stored_run();
    if (ranks_->count() > 1) {
      ranks_->check_same(facts_of(objective_, options, run, step_.device()));
    }
    if (ranks_->rank() == 0) {
      open_directory();
    }
    follow_rank_0();
    progress_ = saved_;
    progress_.planned_steps = options.steps;
    best_is_unscored_ = run.keep_best && saved_.step > 0;
    if (train::LossScale* scale = step_.loss_scale()) {
      scale->restore(saved_.loss_scale);
    }
    earlier_steps_ = saved_.planned_steps;
  }

  bool run(const std::function<bool(const StepReport&)>& on_step) {
    const c10::DeviceGuard on_device(step_.device());
    const at::AutoGradMode grad_mode(true);
    const auto release_signals = c10::make_scope_exit(
        run_.stop_on_signals ? os::catch_stop_signals() : std::function<void()>([] {}));
    leave_evaluation_mode(*objective_.model);
    step_.state();  // which throws if a parameter was replaced
    try {
      train_until_stopped(on_step);
    } catch (const train::Divergence&) {
      throw;
    } catch (...) {
      save_last_whole_step();
      throw;
    }
    save();
    draw_chart();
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
  io::Json json_of_rank_0(const io::Json& own) {
    return io::Json::parse(ranks_->gather(own.dump())[0]);
  }

  void show_objective_the_stored_run() {
    const bool has_run = ranks_->rank() == 0 && run_.resume;
    const auto stored =
        json_of_rank_0(has_run ? train::facts_of_run(run_.directory).identity : Identity())
            .get<Identity>();
    if (objective_.on_resume && !stored.empty()) {
      objective_.on_resume(stored, objective_.identity);
    }
  }

  void open_directory() {
    const train::RunDirectory& directory =
        directory_.emplace(run_.directory, run_.resume, objective_.exported_files);
    const std::optional<train::Progress> stored =
        directory.restore([&](const auto& names) { return step_.state_like(names); },
                          objective_.identity, options_.steps);
    saved_ = stored.value_or(saved_);
    TORCH_CHECK(saved_.step <= options_.steps, "cannot resume the run in ",
                directory.path().string(), ": it has done ", saved_.step,
                " steps, but train.steps is now ", options_.steps);
    if (saved_.step > 0) {
      formats::check_finite(*objective_.model, directory.path() / train::kCheckpointFile);
    }
    if (stored) {
      train::check_not_edited(directory.path(), objective_);
    }
    if (run_.snapshot_every > 0) {
      train::check_no_later_snapshots(directory.path(), saved_.step);
    }
    if (run_.keep_best) {
      best_.emplace(run_, /*resumes=*/stored.has_value());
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
    const StateDict own = step_.state();
    const auto names = std::views::keys(own);
    const io::Json of_rank_0 = json_of_rank_0(std::set<std::string>(names.begin(), names.end()));
    for (const auto& named : step_.state_like(of_rank_0.get<std::set<std::string>>())) {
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
    for (const std::int64_t every : {options_.eval_every, run_.save_every, run_.snapshot_every,
                                     step_.device().is_cpu() ? 1 : kGpuStepsPerRead}) {
      steps = every > 0 ? std::min(steps, every - progress_.step % every) : steps;
    }
    return steps;
  }

  void train_until_stopped(const std::function<bool(const StepReport&)>& on_step) {
    is_cut_short_ = false;
    bool go_on = true;
    const auto record_all = [&] {
      while (!unrecorded_.empty()) {
        if (lacks_evaluation(unrecorded_.front())) {
          add_evaluation(unrecorded_.front());
        }
        metrics_.add(unrecorded_.front());
        unrecorded_.pop_front();
        go_on = (!on_step || on_step(history().back())) && go_on;
      }
      if (progress_.step > 0 && is_due(run_.snapshot_every)) {
        save_with_snapshot();
      }
      if (Clock::now() >= next_chart_) {
        draw_chart();
      }
    };
    if (!history().empty() && lacks_evaluation(history().back())) {
      unrecorded_.push_back(history().back());
    }
    record_all();
    while (go_on && !is_cut_short_ && !finished()) {
      run_steps(steps_until_a_pause());
      record_all();
      go_on = go_on && (!run_.stop_on_signals || os::stop_signal() == 0);
      if (go_on && !is_cut_short_ && !finished() && is_due(run_.save_every) &&
          saved_.step < progress_.step) {
        save();
      }
    }
    if (!is_cut_short_ && !finished()) {
      ranks_->announce_stop();
    }
  }

  /// It does not throw, since the exception that is on its way has the cause.
  void save_last_whole_step() {
    try {
      read_losses();
      for (const StepReport& report : std::exchange(unrecorded_, {})) {
        metrics_.add(report);
      }
      if (step_.is_whole() && progress_.step > saved_.step) {
        save();
      }
    } catch (const std::exception&) {
      TORCH_WARN("the steps after step ", saved_.step, " could not be saved");
    }
  }

  /// Runs the steps back to back.
  void run_steps(std::int64_t count) {
    start_of_unread_ = Clock::now();
    is_cut_short_ = !ranks_->unless_stopped([&] {
      while (std::ssize(unread_) < count) {
        unread_.push_back(step_.run(progress_.step + std::ssize(unread_)));
      }
    });
    read_losses();
  }

  /// Shares the time out equally among the steps.
  void read_losses() {
    const std::int64_t count = std::ssize(unread_);
    if (count == 0) {
      return;
    }
    const at::Tensor all = at::stack(std::exchange(unread_, {})).cpu();
    const auto figures = all.accessor<float, 2>();
    const std::chrono::duration<double> elapsed = Clock::now() - start_of_unread_;

    std::vector<StepReport> reports;
    for (std::int64_t i = 0; i < count; ++i) {
      ++progress_.step;
      progress_.seconds += elapsed.count() / static_cast<double>(count);
      const double rate = options_.learning_rate * options_.schedule(progress_.step - 1);
      const double accuracy = static_cast<double>(figures[i][2]) / figures[i][3];
      reports.push_back({progress_.step, figures[i][0], progress_.seconds, std::nullopt, rate,
                         figures[i][1],
                         objective_.answers ? std::optional(accuracy) : std::nullopt});
      require_finite(run_.float16 || std::isfinite(reports.back().loss), "the loss");
    }
    if (const train::LossScale* scale = step_.loss_scale()) {  // it falls with each skipped step
      progress_.loss_scale = scale->state();
      require_finite(progress_.loss_scale.scale >= 1, "even unscaled, the loss or a gradient");
    }
    unrecorded_.assign(reports.begin(), reports.end());
  }

  bool lacks_evaluation(const StepReport& report) const {
    return objective_.evaluate && !report.evaluation && report.step == progress_.step &&
           (finished() || is_due(options_.eval_every));
  }

  void add_evaluation(StepReport& report) {
    is_cut_short_ = !ranks_->unless_stopped([&] {
      std::optional<Evaluation> sample;
      if (best_is_unscored_) {
        score_best_again();
      }
      if (!finished() || run_.keep_best) {
        sample = evaluate(/*whole=*/false);
      }
      // The whole may take long; and a `best` with no checkpoint beside it is not this run's.
      if (finished() || (run_.keep_best && saved_.step == 0)) {
        metrics_.add(report);
        save();
      }
      const double figure = sample && run_.keep_best ? figure_in(*sample, run_.best_metric) : NAN;
      if (best_) {
        best_->consider(objective_, progress_.step, figure);
      }
      report.evaluation = finished() ? evaluate(/*whole=*/true) : sample;
    });
  }

  /// Only figures of one sample can be compared, and a run may resume with another.
  void score_best_again() {
    std::vector<at::Tensor> weights;
    std::vector<at::Tensor> newest;
    for (const auto& named : train::tensors_of(*objective_.model)) {
      weights.push_back(named.second);
      newest.push_back(named.second.clone());
    }
    const auto put_back = c10::make_scope_exit([&] { at::_foreach_copy_(weights, newest); });
    if (json_of_rank_0(best_ && best_->load_into(*objective_.model)) == true) {
      ranks_->broadcast(weights);
      const double figure = figure_in(evaluate(/*whole=*/false), run_.best_metric);
      if (best_) {
        best_->set_figure(figure);
      }
    }
    best_is_unscored_ = false;
  }

  Evaluation evaluate(bool whole) {
    const nn::EvaluationMode evaluating(*objective_.model);
    ranks_->broadcast(objective_.model->buffers());
    Evaluation evaluation;
    step_.between_steps([&] { evaluation = objective_.evaluate(whole); });
    evaluation = train::evaluation_in(json_of_rank_0(train::as_json(evaluation)));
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

  void save_with_snapshot() {
    if (saved_.step < progress_.step) {
      save();
    }
    if (directory_) {
      train::keep_snapshot(directory_->path(), objective_, progress_.step);
    }
  }

  /// It then waits so long that drawing takes at most a hundredth of the run's time.
  void draw_chart() {
    const Clock::time_point start = Clock::now();
    if (directory_) {
      io::write_atomically(directory_->path() / train::kChartFile, train::loss_chart(history()));
    }
    next_chart_ = start + std::max<Clock::duration>(kBetweenCharts, 100 * (Clock::now() - start));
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
  Clock::time_point next_chart_ = Clock::now() + kBetweenCharts;
  Clock::time_point start_of_unread_;
  std::vector<at::Tensor> unread_;     // the figures of steps that are done
  std::deque<StepReport> unrecorded_;  // of those that are read
  bool is_cut_short_ = false;
  bool best_is_unscored_ = false;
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
