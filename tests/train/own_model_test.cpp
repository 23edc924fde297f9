// What `Trainer` does with a user's own model, when that is frozen, edited or interrupted.
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include <csignal>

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

}  // namespace
}  // namespace headwise::test
