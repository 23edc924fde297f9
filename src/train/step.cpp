#include "train/step.h"

#include <ATen/ATen.h>

#include <array>
#include <random>

#include "ops/autocast.h"
#include "train/cuda_graph.h"

namespace headwise::train {
namespace {

/// A step's random numbers depend only on the seed and its number. So the step count is the
/// whole of the random state and of the position in the data, on any device.
void seed_for_step(at::Device device, std::int64_t seed, std::int64_t step) {
  std::array<std::uint32_t, 2> mixed{};
  std::seed_seq{seed, seed >> 32, step}.generate(mixed.begin(), mixed.end());
  for (const at::Device where : {at::Device(at::kCPU), device}) {
    at::Generator generator = at::globalContext().defaultGenerator(where);
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(std::uint64_t{mixed[0]} << 32 | mixed[1]);
  }
}

}  // namespace

StateDict tensors_of(const torch::nn::Module& model) {
  StateDict tensors;
  for (const auto& named : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& tensor : named) {
      tensors.emplace(tensor.key(), tensor.value().detach());
    }
  }
  return tensors;
}

Step::Step(const Objective& objective, const TrainOptions& options, const RunOptions& run)
    : objective_(objective),
      options_(options),
      autocast_type_(run.bfloat16 ? std::optional(at::kBFloat16) : std::nullopt),
      optimizer_(*objective.model, objective.hidden_matrices, options),
      loss_(at::zeros({}, objective.model->parameters().front().options().dtype(at::kFloat))),
      launch_([this] { compute(); }) {
  if (run.cuda_graph) {
    launch_ = as_cuda_graph(launch_, device());
  }
}

at::Tensor Step::run(std::int64_t steps_done) {
  seed_for_step(device(), options_.seed, steps_done);
  optimizer_.set_schedule(options_.schedule(steps_done));
  first_batch_ = steps_done * options_.accumulation;
  launch_();
  return loss_.clone();
}

void Step::compute() {
  objective_.model->zero_grad();
  loss_.zero_();
  for (std::int64_t i = 0; i < options_.accumulation; ++i) {
    at::Tensor loss;
    {
      const ops::AutocastScope autocast(device().type(), autocast_type_);
      loss = objective_.loss(first_batch_ + i);
    }
    TORCH_CHECK(loss.defined() && loss.dim() == 0, "headwise::Trainer: the loss must be a scalar");
    loss = loss / options_.accumulation;
    loss.backward();
    loss_ += loss.detach();
  }
  optimizer_.step();
}

StateDict Step::state() const {
  StateDict state;
  for (const auto& [name, tensor] : tensors_of(*objective_.model)) {
    state["model." + name] = tensor;
  }
  for (const auto& [name, tensor] : optimizer_.state()) {
    state["optimizer." + name] = tensor;
  }
  return state;
}

}  // namespace headwise::train
