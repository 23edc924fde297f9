// What `Trainer` does with a user's own model, when that is frozen, edited or interrupted.
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <csignal>
#include <fstream>

#include "headwise/headwise.h"
#include "headwise/train/trainer.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

class OwnModel : public OnDevice {
 protected:
  OwnModel() {
    model->register_module("backbone", backbone);
    model->register_module("norm", norm);
    model->register_module("head", head);
  }

  Objective objective() {
    model->to(device());
    return {.model = model,
            .loss = [this](std::int64_t /*batch*/) { return loss_on(at::randn({8, 3}, device())); },
            .hidden_matrices = {backbone->weight, head->weight}};
  }
  at::Tensor loss_on(const at::Tensor& x) { return (head(norm(backbone(x))) - x).square().mean(); }
  RunOptions resumed() const { return {.directory = folder.path(), .resume = true}; }
  static auto until(std::int64_t step) {
    return [=](const StepReport& report) { return report.step < step; };
  }

  std::shared_ptr<torch::nn::Module> model = std::make_shared<torch::nn::Module>();
  torch::nn::Linear backbone{3, 3};
  torch::nn::BatchNorm1d norm{3};
  torch::nn::Linear head{3, 3};
  TrainOptions options{.steps = 60, .learning_rate = 0.01, .warmup = 0, .eval_every = 20};
  ScratchFolder folder;
};
HEADWISE_ON_EVERY_DEVICE(OwnModel);

TEST_P(OwnModel, ReportsTheRateTheUnclippedNormAndTheAccuracyOfAllItsBatches) {
  Objective task = objective();
  task.loss = [&](std::int64_t /*batch*/) { return 2 * head->weight.sum() + 8 * head->bias[0]; };
  task.answers = [&](std::int64_t batch) {
    return at::tensor({batch % 2, 1 + 2 * (batch % 2)}).to(device());
  };
  options.accumulation = 2;
  options.warmup = 4;
  for (const double clip : {0, 1}) {
    options.clip = clip;
    const RunOptions run{.directory = folder / c10::str(clip), .resume = true};
    Trainer(task, options, run).run(until(1));
    const StepReport stored = Trainer(task, options, run).history().at(0);
    EXPECT_EQ(stored.learning_rate, 0.01 / 4);
    EXPECT_EQ(stored.grad_norm, 10);  // the root of 9 * 2^2 + 8^2
    EXPECT_EQ(stored.accuracy, 0.25);
  }
}

TEST_P(OwnModel, TrainsAParameterFromWhenItIsUnfrozen) {
  for (const OptimizerKind optimizer : {OptimizerKind::AdamW, OptimizerKind::Muon}) {
    std::filesystem::remove_all(folder.path());
    options.optimizer = optimizer;
    const Objective task = objective();
    RunOptions run = resumed();
    run.cuda_graph = device().is_cuda();
    const auto moves_until = [&](Trainer& trainer, std::int64_t step) {
      const at::Tensor before = backbone->weight.detach().clone();
      trainer.run(until(step));
      return !backbone->weight.equal(before);
    };
    backbone->weight.requires_grad_(false);
    Trainer(task, options, run).run(until(20));
    backbone->weight.requires_grad_(true);
    {
      Trainer unfrozen(task, options, run);
      EXPECT_TRUE(moves_until(unfrozen, 40));
    }
    backbone->weight.requires_grad_(false);
    options.steps = 100;
    Trainer frozen(task, options, run);
    EXPECT_FALSE(moves_until(frozen, 60));
    backbone->weight.requires_grad_(true);
    EXPECT_TRUE(moves_until(frozen, 80));
    if (optimizer == OptimizerKind::AdamW) {  // its moments outlive the resume
      EXPECT_TRUE(holds(
          load_safetensors(folder / "checkpoint.safetensors").at("optimizer.backbone.weight.steps"),
          {40}));
    }
  }
}

TEST_P(OwnModel, IsRefusedOnceAParameterIsReplaced) {
  Trainer trainer(objective(), options, resumed());
  model->replace_module("head", torch::nn::Linear(3, 3));
  EXPECT_TRUE(refuses([&] { trainer.run(); }, {"replaced"}));
}

TEST_P(OwnModel, KeepsEachModulesMode) {
  Objective task = objective();
  task.evaluate = [&](bool /*whole*/) { return Evaluation{head->is_training() ? kNaN : 1}; };
  norm->eval();
  Trainer trainer(task, options, resumed());
  trainer.run(until(40));
  EXPECT_TRUE(head->is_training() && !norm->is_training());
  EXPECT_TRUE(holds(norm->running_mean, {0, 0, 0}, 0));

  model->eval();
  norm->weight.requires_grad_(false);
  norm->bias.requires_grad_(false);
  trainer.run();
  EXPECT_TRUE(head->is_training() && !norm->is_training());
}

TEST_P(OwnModel, IsSavedAtItsLastWholeStepWhenAnythingThrows) {
  Objective task = objective();
  task.loss = [loss = task.loss](std::int64_t batch) {
    return batch == 15 ? throw std::runtime_error("no data") : loss(batch);
  };
  options.accumulation = 2;
  EXPECT_THROW(Trainer(task, options, resumed()).run(), std::runtime_error);
  {
    Trainer again(objective(), options, resumed());
    EXPECT_EQ(again.steps_done(), 7);
    EXPECT_THROW(again.run([](const StepReport&) -> bool { throw std::logic_error("no log"); }),
                 std::logic_error);
  }
  const Trainer last(objective(), options, resumed());
  EXPECT_GT(last.steps_done(), 7);
  EXPECT_EQ(std::ssize(last.history()), last.steps_done());
}

TEST_P(OwnModel, StopsAndSavesOnASignalIfAsked) {
  Objective task = objective();
  task.loss = [loss = task.loss](std::int64_t batch) {
    if (batch == 4) {
      std::raise(SIGTERM);
    }
    return loss(batch);
  };
  RunOptions run = resumed();
  run.stop_on_signals = true;
  EXPECT_FALSE(Trainer(task, options, run).run());
  EXPECT_EQ(std::signal(SIGTERM, SIG_DFL), SIG_DFL);
  Trainer again(task, options, run);
  EXPECT_EQ(again.steps_done(), 5);
  EXPECT_TRUE(again.run());
}

TEST_P(OwnModel, ResumesAfterAKillBetweenTheCheckpointAndTheExportButNotAfterAnEdit) {
  const std::filesystem::path file = folder / "model.safetensors";
  Trainer(objective(), options, resumed()).run(until(20));
  StateDict earlier = load_safetensors(file);
  Trainer(objective(), options, resumed()).run(until(40));
  save_safetensors(file, earlier);
  EXPECT_EQ(Trainer(objective(), options, resumed()).steps_done(), 40);
  earlier.at("head.bias").zero_();
  save_safetensors(file, earlier);
  EXPECT_TRUE(
      refuses([&] { Trainer(objective(), options, resumed()); }, {"model.safetensors", "edited"}));
  std::filesystem::remove(file);
  EXPECT_TRUE(Trainer(objective(), options, resumed()).run());
}

TEST_P(OwnModel, ExportsItsHeadGates) {
  model->register_module("attention", MultiHeadAttention(4, 2))->set_head_gate(floats({1, 0}));
  Trainer(objective(), {.steps = 1}, resumed()).run();
  EXPECT_TRUE(
      holds(load_safetensors(folder / "model.safetensors").at("attention.head_gate"), {1, 0}));
}

TEST_P(OwnModel, GroupsTrainAsThoseOfLibTorchsAdamW) {
  namespace optim = torch::optim;
  Objective task = objective();
  const at::Tensor x = random({8, 3});
  task.loss = [&](std::int64_t /*batch*/) {
    return (head(backbone(x).tanh()) - x).square().mean();
  };
  task.groups = {{head->parameters(), 0.05, 0.5},
                 {.parameters = {backbone->bias}, .learning_rate = 0}};
  const torch::nn::Linear first(
      std::dynamic_pointer_cast<torch::nn::LinearImpl>(backbone->clone()));
  const torch::nn::Linear last(std::dynamic_pointer_cast<torch::nn::LinearImpl>(head->clone()));
  const auto adamw = [](double rate, double decay) {
    return optim::AdamWOptions(rate).betas({0.9, 0.99}).weight_decay(decay);
  };
  optim::AdamW of_first({first->weight}, adamw(0.01, 0.1));
  optim::AdamW of_last(last->parameters(), adamw(0.05, 0.5));
  for (int step = 0; step < 20; ++step) {
    of_first.zero_grad();
    of_last.zero_grad();
    (last.ptr()->forward(first.ptr()->forward(x).tanh()) - x).square().mean().backward();
    of_first.step();
    of_last.step();
  }
  Trainer(task, {.steps = 20, .learning_rate = 0.01, .clip = 0, .warmup = 0, .final_share = 1},
          {.directory = folder.path(), .cuda_graph = device().is_cuda()})
      .run();
  EXPECT_TRUE(close(backbone->weight, first->weight) && backbone->bias.equal(first->bias));
  EXPECT_TRUE(close(head->weight, last->weight) && close(head->bias, last->bias));
}

TEST_P(OwnModel, AGroupsRateServesMuonTooAndMayOnlyFallOnResuming) {
  options.optimizer = OptimizerKind::Muon;
  Objective task = objective();
  const at::Tensor still = backbone->weight.detach().clone();
  task.groups = {{{backbone->weight}, 0}, {head->parameters(), 0.03}};
  Trainer(task, options, resumed()).run(until(20));
  EXPECT_TRUE(backbone->weight.equal(still));
  const auto refused = [&](std::vector<ParameterGroup> groups, const char* words) {
    Objective other = task;
    other.groups = std::move(groups);
    return refuses([&] { Trainer(other, options, resumed()); }, {words});
  };
  EXPECT_TRUE(refused({}, "parameter groups was 2"));
  EXPECT_TRUE(refused({task.groups[0], {head->parameters(), 0.04}}, "learning_rate was 0.03"));
  EXPECT_TRUE(refused({task.groups[0], {{head->bias}, 0.03}}, "1.parameters was"));
  EXPECT_TRUE(refused({task.groups[1], {{head->bias}}}, "head.bias is in two groups"));
  EXPECT_TRUE(refused({{{still}}}, "parameters of the model"));
  EXPECT_TRUE(refused({{head->parameters(), -1}}, "0 or more"));
  task.groups[1].learning_rate = 0.01;
  EXPECT_TRUE(Trainer(task, options, resumed()).run());
}

TEST_P(OwnModel, AMetricOfTheUsersIsLoggedChoosesTheBestAndResumesExactly) {
  Objective task = objective();
  task.groups = {{head->parameters(), 0.03}};
  const auto steps = model->register_buffer("steps", at::zeros({}, device()));
  task.begin_step = [&](std::int64_t done) {
    steps.fill_(done + 1);
    return 0;
  };
  task.evaluate = [&](bool /*whole*/) {
    const auto step = steps.item<double>();
    return Evaluation{1 / step, {}, {{"f1", -std::abs(step - 19)}, {"undefined", kNaN}}};
  };
  const StateDict start = [&] {
    save_module(*model, folder / "start");
    return load_tensors(folder / "start");
  }();
  const auto train = [&](const char* name, std::int64_t stop) {
    Trainer trainer(task, options,
                    {.directory = folder / name,
                     .resume = true,
                     .keep_best = true,
                     .best_metric = "f1",
                     .higher_is_better = true});
    trainer.run(until(stop));
    return trainer.history();
  };
  const std::vector<StepReport> whole = train("whole", 60);
  load_module(*model, start);
  train("parts", 40);
  const std::vector<StepReport> in_parts = train("parts", 60);
  EXPECT_EQ(in_parts.back().loss, whole.back().loss);
  const Evaluation stored = in_parts.at(39).evaluation.value_or(Evaluation());
  EXPECT_EQ(stored.metrics.at("f1"), -21);
  EXPECT_TRUE(std::isnan(stored.metrics.at("undefined")));
  for (const char* name : {"whole", "parts"}) {
    std::string record;
    std::ifstream(folder / name / "best/best.json") >> record;
    EXPECT_EQ(record, R"({"step":20,"val_f1":-1.0})");
  }

  RunOptions run{.directory = folder / "other", .best_metric = "f2"};
  const auto refused = [&](const char* words) {
    return refuses([&] { Trainer(task, options, run).run(); }, {words});
  };
  EXPECT_TRUE(refused("need keep_best"));
  run.keep_best = true;
  EXPECT_TRUE(refused("set higher_is_better"));
  run.higher_is_better = false;
  EXPECT_TRUE(refused("best_metric is f2"));
}

}  // namespace
}  // namespace headwise::test
