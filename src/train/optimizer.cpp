#include "train/optimizer.h"

#include <ATen/ATen.h>
#include <torch/utils.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "gpu/runtime.h"
#include "ops/cpu.h"
#include "ops/layers/linear.h"

namespace headwise::train {

namespace {

// Muon's published quintic, which is steep at 0 rather than exact at 1.
constexpr double kA = 3.4445;
constexpr double kB = -4.7750;
constexpr double kC = 2.0315;
constexpr int kNewtonSchulzSteps = 5;
constexpr double kLeastNorm = 1e-7;

at::Tensor lying_flat(const at::Tensor& matrix) {
  return matrix.size(0) > matrix.size(1) ? matrix.t() : matrix;
}

/// Tall matrices get longer steps, so that each row changes as much as in a square one.
double step_scale(const at::Tensor& weight) {
  return std::sqrt(std::max(static_cast<double>(weight.size(0)) / weight.size(1), 1.0));
}

/// `orthogonalize` for flat matrices [N,rows,columns], in three launches a step for them all.
at::Tensor orthogonalize_batch(const at::Tensor& matrices) {
  at::Tensor x = matrices / (matrices.norm(2, {1, 2}, /*keepdim=*/true) + kLeastNorm);
  if (gpu::has_bfloat16(x.device())) {
    x = x.to(at::kBFloat16);
  }
  for (int step = 0; step < kNewtonSchulzSteps; ++step) {
    const at::Tensor gram = x.bmm(x.mT());
    x = x.baddbmm(gram.baddbmm(gram, gram, kB, kC), x, kA);
  }
  return x.to(matrices.scalar_type());
}

}  // namespace

at::Tensor orthogonalize(const at::Tensor& matrix) {
  const bool tall = matrix.size(0) > matrix.size(1);
  at::Tensor x = lying_flat(matrix) / (matrix.norm() + kLeastNorm);
  for (int step = 0; step < kNewtonSchulzSteps; ++step) {
    const at::Tensor gram = ops::matrix_product(x, x.t());
    const at::Tensor polynomial = ops::matrix_product(gram, gram).mul_(kC).add_(gram, kB);
    polynomial.diagonal().add_(kA);
    x = ops::matrix_product(polynomial, x);
  }
  return tall ? x.t() : x;
}

Optimizer::Optimizer(const torch::nn::Module& model, const std::vector<at::Tensor>& hidden_matrices,
                     const TrainOptions& options)
    : options_(options) {
  const auto is_among = [](const at::Tensor& x, const std::vector<at::Tensor>& list) {
    return std::any_of(list.begin(), list.end(), [&](const at::Tensor& y) { return x.is_same(y); });
  };
  const bool muon = options.optimizer == OptimizerKind::Muon;
  std::vector<at::Tensor> seen;  // a tied weight has two names
  for (const auto& named : model.named_parameters()) {
    const at::Tensor& parameter = named.value();
    if (!parameter.requires_grad() || is_among(parameter, seen)) {
      continue;
    }
    TORCH_CHECK(parameter.is_contiguous(), "headwise::Trainer: the parameter ", named.key(),
                " must be contiguous");
    seen.push_back(parameter);
    Slot& slot = slots_.emplace_back(Slot{named.key(), parameter, at::zeros_like(parameter)});
    if (!muon || !is_among(parameter, hidden_matrices)) {
      slot.variance = at::zeros_like(parameter);
      slot.steps = at::zeros({}, parameter.options().dtype(at::kFloat));
    }
    TORCH_CHECK(!slot.uses_muon() || parameter.dim() == 2,
                "headwise::Trainer: Muon needs matrices, but ", named.key(), " is ",
                parameter.sizes());
  }
  TORCH_CHECK(!slots_.empty(), "headwise::Trainer: the model has no parameter to train");
  TORCH_CHECK(!muon || std::any_of(slots_.begin(), slots_.end(), std::mem_fn(&Slot::uses_muon)),
              "headwise::Trainer: Muon needs hidden_matrices, the parameters that it is to update");
  adamw_rate_ = at::zeros({}, seen.front().options().dtype(at::kFloat));
  muon_rate_ = at::zeros_like(adamw_rate_);
  set_schedule(1);
}

void Optimizer::set_schedule(double share) {
  adamw_rate_.fill_(share * options_.learning_rate);
  muon_rate_.fill_(share * options_.muon_rate);
}

void Optimizer::step() {
  const torch::NoGradGuard no_grad;
  if (options_.clip > 0) {
    clip();
  }
  step_adamw(/*matrices=*/true);
  step_adamw(/*matrices=*/false);
  step_muon();
}

void Optimizer::clip() const {
  std::vector<at::Tensor> grads;
  for (const Slot& slot : slots_) {
    if (slot.parameter.grad().defined()) {
      grads.push_back(slot.parameter.grad());
    }
  }
  TORCH_CHECK(!grads.empty(), "headwise::Trainer: the loss does not depend on the model");
  const at::Tensor norm = at::stack(at::_foreach_norm(grads)).norm();
  at::_foreach_mul_(grads, (options_.clip / (norm + 1e-6)).clamp_max(1));
}

/// Only matrices decay, so they and the vectors take a call each.
void Optimizer::step_adamw(bool matrices) const {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> grads;
  std::vector<at::Tensor> means;
  std::vector<at::Tensor> variances;
  std::vector<at::Tensor> steps;
  for (const Slot& slot : slots_) {
    const at::Tensor& grad = slot.parameter.grad();
    if (!slot.uses_muon() && grad.defined() && (grad.dim() >= 2) == matrices) {
      parameters.push_back(slot.parameter);
      grads.push_back(grad.contiguous());
      means.push_back(slot.mean);
      variances.push_back(slot.variance);
      steps.push_back(slot.steps);
    }
  }
  if (parameters.empty()) {
    return;
  }
  at::_foreach_add_(steps, 1);
  at::_fused_adamw_(parameters, grads, means, variances, {}, steps, adamw_rate_, options_.beta1,
                    options_.beta2, matrices ? options_.weight_decay : 0, /*eps=*/1e-8,
                    /*amsgrad=*/false, /*maximize=*/false);
}

/// One matrix takes many small operations, which do not divide among threads. So a CPU with
/// enough matrices to go round gives each thread whole ones, and a GPU takes them in batches.
void Optimizer::step_muon() const {
  std::vector<const Slot*> matrices;
  for (const Slot& slot : slots_) {
    if (slot.uses_muon() && slot.parameter.grad().defined()) {
      matrices.push_back(&slot);
    }
  }
  if (!muon_rate_.is_cpu() && !matrices.empty()) {
    return step_muon_in_batches(matrices);
  }
  const auto update = [&](std::int64_t i) {
    const torch::NoGradGuard no_grad;  // each thread has its own mode
    step_muon(*matrices[i]);
  };
  const auto workers = ops::torch_workers();
  if (std::ssize(matrices) >= 2 * workers.count) {
    return workers.run(std::ssize(matrices), update);
  }
  for (std::int64_t i = 0; i < std::ssize(matrices); ++i) {
    update(i);
  }
}

void Optimizer::step_muon(const Slot& slot) const {
  const at::Tensor& weight = slot.parameter;
  slot.mean.lerp_(weight.grad(), 1 - options_.muon_momentum);
  const at::Tensor update = orthogonalize(weight.grad().lerp(slot.mean, options_.muon_momentum));
  if (options_.weight_decay > 0) {
    weight.mul_(1 - muon_rate_ * options_.weight_decay);
  }
  weight.addcmul_(update, muon_rate_, -step_scale(weight));
}

void Optimizer::step_muon_in_batches(const std::vector<const Slot*>& matrices) const {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> grads;
  std::vector<at::Tensor> means;
  for (const Slot* slot : matrices) {
    weights.push_back(slot->parameter);
    grads.push_back(slot->parameter.grad());
    means.push_back(slot->mean);
  }
  at::_foreach_lerp_(means, grads, 1 - options_.muon_momentum);
  const std::vector<at::Tensor> directions =
      at::_foreach_lerp(grads, means, options_.muon_momentum);
  if (options_.weight_decay > 0) {
    at::_foreach_mul_(weights, 1 - muon_rate_ * options_.weight_decay);
  }

  struct OfOneShape {
    std::vector<at::Tensor> weights;
    std::vector<at::Tensor> directions;  // lying flat
  };
  std::map<std::vector<std::int64_t>, OfOneShape> batches;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    OfOneShape& batch = batches[weights[i].sizes().vec()];
    batch.weights.push_back(weights[i]);
    batch.directions.push_back(lying_flat(directions[i]));
  }
  for (const auto& [sizes, batch] : batches) {
    const at::Tensor updates = orthogonalize_batch(at::stack(batch.directions)) * muon_rate_;
    at::_foreach_add_(batch.weights,
                      (sizes[0] > sizes[1] ? updates.mT() : updates).contiguous().unbind(),
                      -step_scale(batch.weights.front()));
  }
}

StateDict Optimizer::state() const {
  StateDict state;
  for (const Slot& slot : slots_) {
    state[slot.name + ".mean"] = slot.mean;
    if (!slot.uses_muon()) {
      state[slot.name + ".variance"] = slot.variance;
      state[slot.name + ".steps"] = slot.steps;
    }
  }
  return state;
}

}  // namespace headwise::train
