#include "train/step.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "ops/autocast.h"
#include "ops/seeds.h"
#include "os/process.h"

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
      autocast_type_(type_of(run) == at::kFloat ? std::nullopt : std::optional(type_of(run))),
      optimizer_(*objective.model, objective.hidden_matrices, options, objective.groups),
      loss_(at::zeros({}, objective.model->parameters().front().options().dtype(at::kFloat))),
      stops_on_signals_(run.stop_on_signals) {
  if (run.float16) {
    loss_scale_.emplace(device());
  }
  TORCH_CHECK(run.cuda_graph || !run.graph_is_optional,
              "headwise::Trainer: graph_is_optional needs cuda_graph");
  if (run.cuda_graph) {
    graphs_.emplace(device(), /*required=*/!run.graph_is_optional);
    if (Launch::from_environment().is_under_torchrun) {
      graphs_->give_up("a step cannot be a CUDA graph under torchrun");
    }
  }
}

at::Tensor Step::run(std::int64_t steps_done) {
  // A step's random numbers depend only on these. So the step count is the whole of the random
  // state and of the position in the data, on any device.
  std::vector<std::int64_t> seeds{options_.seed, options_.seed >> 32, steps_done};
  if (!objective_.shares_batches && ranks_->rank() > 0) {
    seeds.push_back(ranks_->rank());
  }
  ops::seed_generators(device(), seeds);
  optimizer_.set_schedule(options_.schedule(steps_done));
  const std::int64_t shape = objective_.begin_step ? objective_.begin_step(steps_done) : 0;
  if (!graphs_) {
    compute(steps_done);
    return figures();
  }
  if (std::vector<bool> now = switches(); now != switches_) {
    switches_ = std::move(now);
    optimizer_.make_state();
    graphs_->start_again();
  }
  if (!loss_is_checked_ && graphs_->would_capture(shape)) {
    if (loss_depends_on_the_host(steps_done)) {
      graphs_->give_up(
          "the step cannot be a CUDA graph: its loss changes with its batch argument, or with "
          "something else on the host, and a graph would repeat one step's values for ever");
    }
    loss_is_checked_ = true;
  }
  graphs_->run(shape, [&] { compute(steps_done); });
  return figures();
}

at::Tensor Step::figures() const {
  return at::cat({loss_.view(1), optimizer_.gradient_norm().view(1), answers_});
}

void Step::between_steps(const std::function<void()>& work) {
  const ops::AutocastScope autocast(device().type(), autocast_type_);
  try {
    work();
  } catch (const c10::OutOfMemoryError&) {
    if (!graphs_ || !graphs_->give_up_for_memory()) {
      throw;
    }
    objective_.model->zero_grad();  // they lie in the graph's memory
    work();
  }
}

std::optional<std::string> Step::why_no_graph() const {
  return graphs_ ? graphs_->why_none() : std::nullopt;
}

std::int64_t Step::number_of(std::int64_t batch) const {
  return objective_.shares_batches ? batch : batch * ranks_->count() + ranks_->rank();
}

at::Tensor Step::loss_of(std::int64_t batch) const {
  if (stops_on_signals_ && os::stop_signal() != 0) {
    throw StopTraining();
  }
  const ops::AutocastScope autocast(device().type(), autocast_type_);
  at::Tensor loss = objective_.loss(number_of(batch));
  TORCH_CHECK(loss.defined() && loss.dim() == 0, "headwise::Trainer: the loss must be a scalar");
  return loss;
}

void Step::compute(std::int64_t steps_done) {
  objective_.model->zero_grad();
  loss_.zero_();
  accumulate(steps_done);
  ranks_->sum_gradients(*objective_.model, loss_);  // so an overflow reaches every rank
  if (objective_.answers && ranks_->count() > 1) {
    ranks_->sum({answers_});
  }
  is_whole_ = false;
  optimizer_.step(loss_scale_ ? loss_scale_->unscale(optimizer_.gradients(), loss_) : at::Tensor());
  is_whole_ = true;
}

/// Leaves this rank's terms of the step's loss and gradients. Where batches count by their targets
/// these are a running mean, since a sum would overflow in float16.
void Step::accumulate(std::int64_t steps_done) {
  const bool ranks_differ = ranks_->count() > 1 && !objective_.shares_batches;
  const bool by_targets = objective_.targets && (options_.accumulation > 1 || ranks_differ);
  const auto share_of = [](const at::Tensor& part, const at::Tensor& all) {
    return part / all.clamp_min(std::numeric_limits<float>::min());
  };
  at::Tensor targets_so_far = by_targets ? at::zeros_like(loss_) : at::Tensor();
  for (std::int64_t i = 0; i < options_.accumulation; ++i) {
    const std::int64_t batch = steps_done * options_.accumulation + i;
    at::Tensor loss = loss_of(batch);
    if (objective_.answers) {
      const at::Tensor answers = objective_.answers(number_of(batch));
      TORCH_CHECK(answers.defined() && answers.sizes() == answers_.sizes(),
                  "headwise::Trainer: answers must be [2], the right ones and all");
      i == 0 ? answers_.copy_(answers.detach()) : answers_.add_(answers.detach());
    }
    if (by_targets) {
      const at::Tensor targets = objective_.targets(number_of(batch));
      TORCH_CHECK(targets.defined() && targets.dim() == 0,
                  "headwise::Trainer: targets must be a scalar");
      const at::Tensor before =
          std::exchange(targets_so_far, targets_so_far + targets.detach().to(at::kFloat));
      reweigh(share_of(before, targets_so_far));
      loss = at::where(targets > 0, loss, 0) * share_of(targets.detach(), targets_so_far);
    }
    const std::int64_t terms = (by_targets ? 1 : options_.accumulation) * ranks_->count();
    loss = terms > 1 ? loss / terms : loss;
    if (loss.requires_grad() ||
        !(objective_.shares_batches || by_targets)) {  // a part may be empty
      (loss_scale_ ? loss_scale_->scaled(loss) : loss).backward();
    }
    loss_ += loss.detach();
  }
  if (by_targets && ranks_differ) {
    const at::Tensor of_all_ranks = targets_so_far.clone();
    ranks_->sum({of_all_ranks});
    reweigh(share_of(targets_so_far, of_all_ranks) * ranks_->count());
  }
}

void Step::reweigh(const at::Tensor& factor) {
  std::vector<at::Tensor> terms = optimizer_.gradients();
  terms.push_back(loss_);
  at::_foreach_mul_(terms, factor);
}

std::vector<bool> Step::switches() const {
  std::vector<bool> all{objective_.model->is_training()};
  for (const auto& module : modules_) {
    all.push_back(module->is_training());
  }
  for (const at::Tensor& parameter : parameters_) {
    all.push_back(parameter.requires_grad());
  }
  return all;
}

/// With the same numbers on the device, the loss must be the same when it is called again, and when
/// the host is as in other steps. This leaves the model and the generators as they were.
bool Step::loss_depends_on_the_host(std::int64_t steps_done) const {
  const auto loss_as_in = [&](std::int64_t step) {
    const auto same_numbers = ops::restoring_generators(device());
    ops::seed_generators(at::kCPU, {step});
    std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
    for (const at::Tensor& buffer : objective_.model->buffers()) {
      buffers.emplace_back(buffer.detach(), buffer.detach().clone());
    }
    const auto put_back = c10::make_scope_exit([&] {
      for (const auto& [buffer, before] : buffers) {
        buffer.copy_(before);
      }
    });
    return loss_of(step * options_.accumulation).item<double>();
  };
  const double loss = loss_as_in(steps_done);
  const auto change_in = [&](std::int64_t step) { return std::abs(loss_as_in(step) - loss); };
  // Sums with atomic additions differ a little from one call to the next.
  const double noise = change_in(steps_done);
  const double allowed = 1e-5 * std::abs(loss) + 4 * noise;
  return noise > 1e-3 * std::abs(loss) || change_in(steps_done - 1) > allowed ||
         change_in(options_.steps - 1) > allowed;
}

StateDict Step::state_like(const std::set<std::string>& names) {
  optimizer_.make_state(
      [&](const std::string& name) { return names.contains("optimizer." + name); });
  StateDict like = state();
  std::erase_if(like, [&](const auto& entry) {
    const std::string& name = entry.first;
    return name.starts_with("optimizer.") &&
           !names.contains(name.substr(0, name.rfind('.')) + ".mean");
  });
  return like;
}

StateDict Step::state() const {
  TORCH_CHECK(
      std::ranges::equal(parameters_, objective_.model->parameters(),
                         [](const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); }),
      "headwise::Trainer: a parameter was added or replaced after the trainer was made, and "
      "it cannot train that one");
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
