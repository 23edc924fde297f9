#include <torch/nn/modules/linear.h>

#include <fstream>

#include "gpu/runtime.h"
#include "headwise/io/safetensors.h"
#include "headwise/nn/convert.h"
#include "headwise/train/device.h"
#include "headwise/train/language_model.h"
#include "io/json.h"
#include "support/testing.h"
#include "train/optimizer.h"

namespace headwise::test {
namespace {

at::Tensor losses_of(const Trainer& trainer) {
  std::vector<double> losses;
  for (const StepReport& report : trainer.history()) {
    losses.push_back(report.loss);
  }
  return at::tensor(losses);
}

class Training : public OnDevice {
 protected:
  struct Session {
    std::shared_ptr<Dataset> data;
    LanguageModel model;
    Trainer trainer;

    Session(const Recipe& recipe, const RunOptions& run, at::Device where = device())
        : data(generated_dataset(recipe, where)),
          model(new_language_model(recipe, *data, where)),
          trainer(language_objective(model, data), recipe.train, run) {}

    bool run_until(std::int64_t step) {
      return trainer.run([=](const StepReport& report) { return report.step < step; });
    }
  };

  /// A user's own model and data: a line through fixed points, `rows` of them at a time.
  static Objective line_fit(std::int64_t rows) {
    torch::manual_seed(3);
    torch::nn::Linear line(2, 1);
    line->to(device());
    const at::Tensor points = random({400, 2});
    return {line.ptr(), [=](std::int64_t batch) mutable {
              const at::Tensor x = points.narrow(0, batch * rows % 400, rows);
              return (line(x) - x.sum(1, true)).square().mean();
            }};
  }

  Recipe recipe{
      .data = {.task = Task::Reverse, .length = 4},
      .model = {.context = 8, .layers = 2, .heads = 2, .width = 16},
      .train = {.steps = 50, .batch = 64, .learning_rate = 3e-3, .warmup = 5, .eval_every = 20}};
  ScratchFolder folder;
};
HEADWISE_ON_EVERY_DEVICE(Training);

TEST_P(Training, FusedAndPerHeadFollowTheSameLossesAndMoveAllFourMatrices) {
  Session fused(recipe, {folder / "fused"});
  recipe.model.attention = AttentionForm::PerHead;
  Session per_head(recipe, {folder / "per-head"});
  const StateDict before = fused.model.transformer->state_dict();
  fused.trainer.run();
  per_head.trainer.run();

  const at::Tensor losses = losses_of(fused.trainer);
  ASSERT_EQ(losses.numel(), 50);
  EXPECT_TRUE(close(losses_of(per_head.trainer), losses, 1e-4));
  EXPECT_LT(losses[-1].item<double>(), losses[0].item<double>() - 0.2);
  for (const Session* session : {&fused, &per_head}) {
    const StateDict after = session->model.transformer->state_dict();
    for (const char* matrix : {"W_q", "W_k", "W_v", "W_o"}) {
      const std::string name = c10::str("blocks.1.attention.", matrix, ".weight");
      EXPECT_FALSE(close(after.at(name), before.at(name), 0.01)) << name;
    }
  }
}

TEST_P(Training, WithMuonFusedAndPerHeadTakeTheSameStepsForAnyHeadsAndWidths) {
  for (const auto [heads, kdim] : {std::array{1, 24}, {3, 24}, {8, 24}, {4, 10}}) {
    MultiHeadAttention fused(MultiHeadAttentionOptions(24, heads).kdim(kdim).bias(false));
    fused->to(device());
    const PerHeadMultiHeadAttention per_head = to_per_head(fused);
    const StateDict before = fused->state_dict();
    const at::Tensor x = random({8, 10, 24});
    const auto train = [&](const auto& module) {
      const Objective objective{
          .model = module.ptr(),
          .loss =
              [&](std::int64_t) {
                return (module->forward(x, x.narrow(2, 0, kdim), x) - x).square().mean();
              },
          .hidden_matrices = module->parameters()};
      const ScratchFolder run;
      Trainer(objective, {.steps = 4, .optimizer = OptimizerKind::Muon, .warmup = 0}, {run.path()})
          .run();
      return module->state_dict();
    };
    const StateDict expected = train(fused);
    const bool in_bfloat16 = device().is_cuda() && gpu::has_bfloat16({at::kCUDA, 0});
    for (const auto& [name, actual] : train(per_head)) {
      const at::Tensor error =
          (actual - expected.at(name)).norm() / (actual - before.at(name)).norm();
      EXPECT_TRUE(holds(error, {0}, in_bfloat16 ? 0.05 : 1e-3))
          << name << ", " << heads << " heads";
    }
  }
}

TEST_P(Training, RefusesHiddenMatricesThatAreNoParameters) {
  Objective objective = line_fit(5);
  const at::Tensor weight = objective.model->parameters()[0];
  objective.hidden_matrices = {weight, weight.detach()};
  EXPECT_TRUE(
      refuses([&] { Trainer(objective, {.optimizer = OptimizerKind::Muon}, {folder.path()}); },
              {"hidden_matrices must be parameters"}));
}

TEST_P(Training, ResumesWhereItStopped) {
  recipe.model.dropout = 0.2;
  recipe.train.accumulation = 2;
  recipe.train.optimizer = OptimizerKind::Muon;
  Session whole(recipe, {folder / "whole"});
  whole.trainer.run();

  EXPECT_FALSE(Session(recipe, {.directory = folder / "parts", .resume = true}).run_until(20));
  std::ofstream(folder / "parts/metrics.jsonl", std::ios::app)
      << R"({"step":21,"loss":9,"seconds":9})" << '\n'
      << R"({"step":22,"lo)";
  Session resumed(recipe, {.directory = folder / "parts", .resume = true});
  EXPECT_EQ(resumed.trainer.steps_done(), 20);
  EXPECT_TRUE(resumed.trainer.run());

  const double tolerance = device().is_cpu() ? 0 : 1e-2;  // a GPU's sums have no fixed order
  EXPECT_TRUE(close(losses_of(resumed.trainer), losses_of(whole.trainer), tolerance));
  const StateDict saved = load_language_model(folder / "parts").transformer->state_dict();
  for (const auto& [name, tensor] : whole.model.transformer->state_dict()) {
    EXPECT_TRUE(close(saved.at(name), tensor, tolerance)) << name;
  }
}

TEST_P(Training, MovesBetweenItsDeviceAndTheCpu) {
  const RunOptions run{.directory = folder.path(), .resume = true};
  Session(recipe, run).run_until(20);
  Session(recipe, run, at::kCPU).run_until(40);
  Session last(recipe, run);
  EXPECT_EQ(last.trainer.steps_done(), 40);
  EXPECT_TRUE(last.trainer.run());
  EXPECT_LT(last.trainer.history().back().loss, last.trainer.history().front().loss - 0.2);
}

TEST_P(Training, InBFloat16StaysCloseToFloat32) {
  recipe.train.steps = 10;
  Session exact(recipe, {folder / "exact"});
  Session narrow(recipe, {.directory = folder / "narrow", .bfloat16 = true});
  exact.trainer.run();
  narrow.trainer.run();
  EXPECT_TRUE(close(losses_of(narrow.trainer), losses_of(exact.trainer), 0.02));
  EXPECT_FALSE(close(losses_of(narrow.trainer), losses_of(exact.trainer), 1e-6));
}

TEST_P(Training, InFloat16FollowsFloat32AndKeepsGradientsThatWouldUnderflow) {
  recipe.train.steps = 10;
  Session exact(recipe, {folder / "exact"});
  Session narrow(recipe, {.directory = folder / "narrow", .float16 = true});
  exact.trainer.run();
  narrow.trainer.run();
  EXPECT_TRUE(close(losses_of(narrow.trainer), losses_of(exact.trainer), 2e-3));
  EXPECT_FALSE(close(losses_of(narrow.trainer), losses_of(exact.trainer), 1e-7));

  const auto gradient = [&](const RunOptions& run) {
    Objective objective = line_fit(100);
    objective.loss = [loss = objective.loss](std::int64_t batch) { return loss(batch) * 1e-7; };
    Trainer(objective, {.steps = 1}, run).run();
    return objective.model->parameters()[0].grad() * 1e7;
  };
  EXPECT_TRUE(close(gradient({.directory = folder / "a", .float16 = true}),
                    gradient({folder / "b"}), 0.02));
  EXPECT_TRUE(
      refuses([&] { gradient({.directory = folder / "c", .bfloat16 = true, .float16 = true}); },
              {"not both"}));
}

TEST_P(Training, InFloat16SkipsAStepThatOverflowsAndStoresItsScale) {
  recipe.train.accumulation = 2;
  recipe.train.steps = 12;
  for (const OptimizerKind optimizer : {OptimizerKind::AdamW, OptimizerKind::Muon}) {
    recipe.train.optimizer = optimizer;
    const ScratchFolder run;
    // Step 7 overflows in its gradients, and step 8 in its loss. On a GPU both are replayed.
    const auto train_to = [&](std::int64_t steps) {
      const auto data = generated_dataset(recipe, device());
      Objective objective = language_objective(new_language_model(recipe, *data, device()), data);
      const at::Tensor plants = at::empty({2}, device());
      objective.begin_step = [=](std::int64_t done) {
        plants.copy_(floats({done == 6 ? 1e9 : 1, done == 7 ? kInfinity : 0}));
        return 0;
      };
      objective.loss = [=, loss = objective.loss](std::int64_t batch) {
        return batch % 2 == 0 ? loss(batch) : loss(batch) * plants[0] + plants[1];
      };
      recipe.train.steps = steps;
      Trainer trainer(objective, recipe.train,
                      {.directory = run.path(),
                       .resume = true,
                       .float16 = true,
                       .cuda_graph = device().is_cuda()});
      trainer.run();
      EXPECT_EQ(std::ssize(trainer.history()), steps);
      return load_safetensors(run / "checkpoint.safetensors");
    };
    recipe.train.decay = Decay::None;
    const StateDict before = train_to(6);
    std::filesystem::remove_all(run.path());
    for (const auto& [name, tensor] : train_to(8)) {
      EXPECT_TRUE(close(tensor, before.at(name), device().is_cpu() ? 0 : 1e-5)) << name;
    }
    EXPECT_FALSE(
        close(train_to(9).at("model.token_embedding"), before.at("model.token_embedding"), 1e-4));
    const std::string header =
        load_safetensors_metadata(run / "checkpoint.safetensors").at("headwise.checkpoint");
    EXPECT_EQ(io::Json::parse(header).at("loss_scale"), 4096 / 4);
  }
}

TEST_P(Training, InFloat16StopsWhereNoScaleHelps) {
  Objective objective = line_fit(5);
  objective.loss = [loss = objective.loss](std::int64_t batch) { return loss(batch) * 1e9; };
  Trainer trainer(objective, {}, {.directory = folder.path(), .float16 = true});
  EXPECT_TRUE(refuses([&] { trainer.run(); }, {"even unscaled", "float32"}));
}

TEST_P(Training, AsACudaGraphMatchesTheEagerStep) {
  const RunOptions graphed{.directory = folder / "graphed", .cuda_graph = true};
  if (device().is_cpu()) {
    EXPECT_TRUE(refuses([&] { Session(recipe, graphed); }, {"needs a GPU"}));
    return;
  }
  Session eager(recipe, {folder / "eager"});
  Session replayed(recipe, graphed);
  eager.trainer.run();
  replayed.trainer.run();
  EXPECT_TRUE(close(losses_of(replayed.trainer), losses_of(eager.trainer), 1e-3));
}

class GpuTraining : public Training {};
HEADWISE_ON_A_GPU(GpuTraining);

TEST_P(GpuTraining, AsACudaGraphMatchesWithDropoutMuonAndBFloat16) {
  recipe.model.dropout = 0.25;
  recipe.model.positions = Positions::Rotary;
  recipe.train.accumulation = 2;
  recipe.train.optimizer = OptimizerKind::Muon;
  recipe.train.steps = 20;
  Session eager(recipe, {.directory = folder / "eager", .bfloat16 = true});
  Session replayed(recipe, {.directory = folder / "graphed", .bfloat16 = true, .cuda_graph = true});
  eager.trainer.run();
  replayed.trainer.run();
  EXPECT_TRUE(close(losses_of(replayed.trainer), losses_of(eager.trainer), 5e-3));
}

TEST_P(GpuTraining, RefusesAGraphOfALossThatDependsOnTheHost) {
  const Objective indexed = line_fit(5);
  std::int64_t calls = 0;
  const std::vector<std::function<at::Tensor(std::int64_t)>> losses{
      indexed.loss, [&](std::int64_t batch) { return indexed.loss(batch / 10); },
      [&](std::int64_t /*batch*/) { return indexed.loss(++calls); },
      [&](std::int64_t /*batch*/) { return indexed.loss(0) * at::rand({}); }};
  for (const auto& loss : losses) {
    const ScratchFolder runs;
    const Objective objective{indexed.model, loss};
    Trainer required(objective, {.steps = 20}, {.directory = runs / "a", .cuda_graph = true});
    EXPECT_TRUE(refuses([&] { required.run(); }, {"CUDA graph", "batch argument"}));
    Trainer optional(objective, {.steps = 20},
                     {.directory = runs / "b", .cuda_graph = true, .graph_is_optional = true});
    EXPECT_TRUE(optional.run());
    EXPECT_TRUE(optional.why_no_graph());
  }
}

TEST_P(GpuTraining, LeavesNoTraceOfCheckingTheLossInBuffers) {
  Objective objective = line_fit(5);
  const at::Tensor calls = objective.model->register_buffer("calls", at::zeros({}, device()));
  objective.loss = [=, loss = objective.loss](std::int64_t /*batch*/) {
    return loss(0) * calls.add_(1).clone();
  };
  Trainer(objective, {.steps = 6}, {.directory = folder.path(), .cuda_graph = true}).run();
  EXPECT_TRUE(holds(calls, {6}));
}

TEST_P(GpuTraining, GivesUpAnOptionalGraphWhoseMemoryAnEvaluationNeeds) {
  Objective objective = line_fit(5);
  objective.loss = [loss = objective.loss](std::int64_t /*batch*/) { return loss(0); };
  int evaluations = 0;
  objective.evaluate = [&](bool /*whole*/) {
    TORCH_CHECK_WITH(OutOfMemoryError, ++evaluations > 1, "CUDA out of memory");
    return Evaluation{1};
  };
  Trainer trainer(objective, {.steps = 12, .eval_every = 6},
                  {.directory = folder.path(), .cuda_graph = true, .graph_is_optional = true});
  EXPECT_TRUE(trainer.run());
  EXPECT_EQ(trainer.why_no_graph(), "the GPU has too little memory for a graph");
}

TEST_P(GpuTraining, WithMuonInBatchesFollowsTheCpu) {
  // The same gradients on both devices, for matrices that are wide, tall and of one shape.
  const auto changes_on = [&](at::Device where) {
    torch::manual_seed(5);
    const auto model = std::make_shared<torch::nn::Module>();
    for (const auto [rows, columns] : {std::array{16, 48}, {48, 16}, {16, 48}, {32, 64}}) {
      model->register_parameter(c10::str("matrix_", model->parameters().size()),
                                at::randn({rows, columns}).to(where) / 10);
    }
    const auto weights = [&] { return at::flatten_dense_tensors(model->parameters()); };
    const at::Tensor before = weights().detach();
    const at::Tensor gradients = at::randn({3, before.numel()}).to(where);
    const Objective objective{
        .model = model,
        .loss = [&](std::int64_t batch) { return weights().dot(gradients[batch]); },
        .hidden_matrices = model->parameters()};
    TrainOptions options{.steps = 3, .weight_decay = 0.5, .warmup = 0};
    options.optimizer = OptimizerKind::Muon;
    Trainer(objective, options, {folder / where.str()}).run();
    return (weights().detach() - before).cpu();
  };
  const at::Tensor expected = changes_on(at::kCPU);
  const double tolerance = gpu::has_bfloat16({at::kCUDA, 0}) ? 0.05 : 1e-4;
  EXPECT_TRUE(holds((changes_on(device()) - expected).norm() / expected.norm(), {0}, tolerance));
}

TEST_P(Training, NeverOverwritesSharesOrMixesUpRuns) {
  const RunOptions resume{.directory = folder.path(), .resume = true};
  {
    Session running(recipe, resume);
    EXPECT_TRUE(refuses([&] { Session(recipe, resume); }, {"another run"}));
    running.run_until(20);
  }
  EXPECT_TRUE(refuses([&] { Session(recipe, {folder.path()}); }, {"already holds a run"}));
  Recipe other = recipe;
  other.model.layers = 1;
  other.train.seed = 7;
  EXPECT_TRUE(refuses([&] { Session(other, resume); },
                      {"model.layers was 2 and is now 1", "train.seed was 1 and is now 7"}));
  recipe.train.steps = 10;
  EXPECT_TRUE(refuses([&] { Session(recipe, resume); }, {"20 steps"}));
  recipe.train.steps = 60;
  EXPECT_EQ(Session(recipe, resume).trainer.earlier_steps(), 50);

  std::filesystem::remove(folder / "checkpoint.safetensors");
  EXPECT_TRUE(refuses([&] { Session(recipe, resume); }, {"already holds a model"}));
}

TEST_P(Training, AccumulatedBatchesEqualOneLargeBatch) {
  TrainOptions options{.steps = 80, .learning_rate = 0.1, .weight_decay = 0, .warmup = 0};
  Trainer large(line_fit(20), options, {folder / "large"});
  options.accumulation = 4;
  Trainer accumulated(line_fit(5), options, {folder / "accumulated"});
  large.run();
  accumulated.run();
  EXPECT_TRUE(close(losses_of(accumulated), losses_of(large)));
  EXPECT_TRUE(
      holds(load_safetensors(folder / "large/model.safetensors").at("weight"), {1, 1}, 0.05));
}

TEST_P(Training, StopsAtALossThatIsNotFiniteAndKeepsTheLastCheckpoint) {
  Objective objective = line_fit(5);
  objective.loss = [loss = objective.loss](std::int64_t batch) {
    return loss(batch) * (batch < 25 ? 1 : kNaN);
  };
  const RunOptions run{.directory = folder.path(), .resume = true, .save_every = 10};
  EXPECT_TRUE(refuses([&] { Trainer(objective, {}, run).run(); }, {"step 26", "step 20 is kept"}));
  EXPECT_EQ(Trainer(objective, {}, run).steps_done(), 20);
  EXPECT_TRUE(objective.model->parameters()[0].isfinite().all().item<bool>());
  EXPECT_EQ(Trainer(objective, {.learning_rate = 1e-5}, run).steps_done(), 20);
  EXPECT_TRUE(refuses([&] { Trainer(objective, {.learning_rate = 1}, run); }, {"learning_rate"}));
}

TEST_P(Training, StoppedBetweenBatchesOrInAnEvaluationEndsAsIfUnbroken) {
  std::int64_t calls_left = -1;
  const auto train = [&](const std::string& name) {
    Objective objective = line_fit(5);
    objective.loss = [&, loss = objective.loss](std::int64_t batch) {
      return calls_left-- == 0 ? throw StopTraining() : loss(batch);
    };
    objective.evaluate = [&, model = objective.model](bool /*whole*/) {
      const auto sum = model->parameters()[0].sum().item<double>();
      return calls_left-- == 0 ? throw StopTraining() : Evaluation{sum};
    };
    TrainOptions options{.steps = 4, .learning_rate = 0.1, .warmup = 0, .eval_every = 2};
    options.accumulation = 2;
    Trainer trainer(objective, options, {.directory = folder / name, .resume = true});
    std::vector<double> figures{trainer.run() ? 1.0 : 0.0};
    for (const StepReport& report : trainer.history()) {
      figures.insert(figures.end(), {report.loss, report.evaluation.value_or(Evaluation()).loss});
    }
    return figures;
  };
  const std::vector<double> unbroken = train("unbroken");
  for (std::int64_t call = 0; call < 10; ++call) {  // eight batches and two evaluations
    calls_left = call;
    EXPECT_EQ(train(c10::str(call))[0], 0) << call;
    EXPECT_EQ(train(c10::str(call)), unbroken) << call;
  }
}

TEST_P(Training, IsSavedBeforeItsLastEvaluation) {
  Objective objective = line_fit(5);
  objective.evaluate = [](bool /*whole*/) -> Evaluation { TORCH_CHECK(false, "it broke"); };
  const RunOptions run{.directory = folder.path(), .resume = true};
  EXPECT_TRUE(refuses([&] { Trainer(objective, {.steps = 3}, run).run(); }, {"it broke"}));
  EXPECT_EQ(Trainer(objective, {.steps = 3}, run).steps_done(), 3);
  EXPECT_TRUE(std::filesystem::exists(folder / "model.safetensors"));
}

TEST(Muon, KeepsSingularVectorsAndEvensOutTheirValues) {
  torch::manual_seed(0);
  for (const at::Tensor& matrix : {at::randn({20, 50}), at::randn({50, 20})}) {
    const auto [u, values, vt] = at::linalg_svd(matrix, /*full_matrices=*/false);
    const at::Tensor inner = u.t().mm(train::orthogonalize(matrix)).mm(vt.t());
    EXPECT_TRUE(close(inner, inner.diag().diag(), 1e-4));
    EXPECT_TRUE(close(inner.diag(), at::ones({20}), 0.33));
  }
}

TEST(Devices, ThatAreNotThereAreRefusedWithTheReason) {
  EXPECT_EQ(select_device("auto").is_cuda(), at::getNumGPUs() > 0);
  EXPECT_TRUE(refuses([] { select_device("cuda:99"); }, {"cuda:99"}));
  for (const char* name : {"gpu", "cuda:", "cuda:-1", "cuda:0x"}) {
    EXPECT_TRUE(refuses([&] { select_device(name); }, {"auto, cpu, cuda or cuda:N"}));
  }
}

}  // namespace
}  // namespace headwise::test
