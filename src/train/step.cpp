#include "train/step.h"

#include <ATen/ATen.h>

#include "ops/autocast.h"
#include "train/cuda_graph.h"
#include "train/seeds.h"

namespace headwise::train {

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
    TORCH_CHECK(!Launch::from_environment().is_under_torchrun,
                "a step cannot be a CUDA graph under torchrun");
    launch_ = as_cuda_graph(launch_, device());
  }
}

at::Tensor Step::run(std::int64_t steps_done) {
  // A step's random numbers depend only on these. So the step count is the whole of the random
  // state and of the position in the data, on any device.
  std::vector<std::int64_t> seeds{options_.seed, options_.seed >> 32, steps_done};
  if (!objective_.shares_batches && ranks_->rank() > 0) {
    seeds.push_back(ranks_->rank());
  }
  seed_generators(device(), seeds);
  optimizer_.set_schedule(options_.schedule(steps_done));
  first_batch_ = steps_done * options_.accumulation;
  launch_();
  return loss_.clone();
}

void Step::compute() {
  objective_.model->zero_grad();
  loss_.zero_();
  for (std::int64_t i = 0; i < options_.accumulation; ++i) {
    const std::int64_t batch = first_batch_ + i;
    at::Tensor loss;
    {
      const ops::AutocastScope autocast(device().type(), autocast_type_);
      loss = objective_.loss(objective_.shares_batches ? batch
                                                       : batch * ranks_->count() + ranks_->rank());
    }
    TORCH_CHECK(loss.defined() && loss.dim() == 0, "headwise::Trainer: the loss must be a scalar");
    loss = loss / (options_.accumulation * ranks_->count());
    if (loss.requires_grad() || !objective_.shares_batches) {  // a share may be empty
      loss.backward();
    }
    loss_ += loss.detach();
  }
  ranks_->sum_gradients(*objective_.model, loss_);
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
