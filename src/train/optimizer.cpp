#include "train/optimizer.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/utils.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "gpu/runtime.h"
#include "headwise/nn/per_head_attention.h"
#include "nn/weights/parts.h"
#include "ops/layers/fused.h"
#include "ops/layers/product.h"

namespace headwise::train {

namespace {

// Muon's published quintic, which is steep at 0 rather than exact at 1.
constexpr double kA = 3.4445;
constexpr double kB = -4.7750;
constexpr double kC = 2.0315;
constexpr int kNewtonSchulzSteps = 5;
constexpr double kLeastNorm = 1e-7;

/// Matrices [...,rows,columns], transposed if `like` is tall.
at::Tensor flat_like(const at::Tensor& like, const at::Tensor& matrices) {
  return like.size(-2) > like.size(-1) ? matrices.mT() : matrices;
}

/// a b. The kernel, unlike a BLAS, gives a task the same result on whichever thread it runs.
at::Tensor times(const at::Tensor& a, const at::Tensor& b) {
  const bool in_kernel = ops::suit_kernels({a, b}) &&
                         (at::get_num_threads() == 1 || ops::kernel_beats_blas(a.size(0), b));
  return in_kernel ? ops::matrix_product(a, b) : a.mm(b);
}

/// `orthogonalize` for matrices [N,rows,columns], in three launches a step for them all. The
/// result is in bfloat16 where the GPU has that.
at::Tensor orthogonalize_batch(const at::Tensor& matrices) {
  const at::Tensor flat = flat_like(matrices, matrices);
  at::Tensor x =
      at::empty_like(flat, gpu::has_bfloat16(flat.device()) ? at::kBFloat16 : flat.scalar_type());
  at::div_out(x, flat, matrices.norm(2, {1, 2}, true) + kLeastNorm);
  for (int step = 0; step < kNewtonSchulzSteps; ++step) {
    const at::Tensor gram = x.bmm(x.mT());
    x = x.baddbmm(gram.baddbmm(gram, gram, kB, kC), x, kA);
  }
  return flat_like(matrices, x);
}

/// Matrices of one shape; on a CPU, only one. A matrix may be several parameters, one below
/// another.
struct MuonBatch {
  std::int64_t rows;
  std::int64_t columns;
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> grads;
  std::vector<at::Tensor> means;

  /// Each parameter's rows of [N,rows,columns], or of [N * rows,columns].
  std::vector<at::Tensor> split(const at::Tensor& matrices) const {
    std::vector<std::int64_t> heights(weights.size());
    std::ranges::transform(weights, heights.begin(), [](const at::Tensor& x) { return x.size(0); });
    return matrices.flatten(0, -2).split_with_sizes(heights);
  }
};

void update_with_muon(const MuonBatch& batch, const at::Tensor& rate, double momentum,
                      double weight_decay) {
  const auto& [rows, columns, weights, grads, means] = batch;
  at::_foreach_lerp_(means, grads, 1 - momentum);
  const std::vector<at::Tensor> parts = at::_foreach_lerp(grads, means, momentum);
  const at::Tensor directions = parts.size() == 1 ? parts[0] : at::cat(parts);
  if (weight_decay > 0) {
    at::_foreach_mul_(weights, 1 - rate * weight_decay);
  }
  // Tall matrices get longer steps, so that each row changes as much as in a square one.
  const double scale = std::sqrt(std::max(static_cast<double>(rows) / columns, 1.0));
  if (directions.is_cpu()) {
    const std::vector<at::Tensor> updates = batch.split(orthogonalize(directions));
    for (std::size_t i = 0; i < weights.size(); ++i) {
      weights[i].addcmul_(updates[i], rate, -scale);
    }
  } else {
    // One launch also casts and transposes. A rate with no dimension would be rounded to 16 bits.
    at::Tensor updates = directions.reshape({-1, rows, columns}).contiguous();
    at::mul_out(updates, orthogonalize_batch(updates), rate.view({1}));
    at::_foreach_add_(weights, batch.split(updates), -scale);
  }
}

/// For each weight of an attention head, the first one of the matrix that the fused form keeps it
/// in.
std::map<const c10::TensorImpl*, const c10::TensorImpl*> fused_matrices(
    const torch::nn::Module& model) {
  std::map<const c10::TensorImpl*, const c10::TensorImpl*> firsts;
  const auto note = [&](const torch::nn::Module& module) {
    const auto* per_head = module.as<PerHeadMultiHeadAttention>();
    if (per_head == nullptr) {
      return;
    }
    const auto weights = [&](Projection which) {
      return nn::Storage::of(*per_head, which).weights;
    };
    const MultiHeadAttentionOptions& options = per_head->options;
    const bool are_one = options.kdim() == options.d_model() && options.vdim() == options.d_model();
    for (const Projection which : {Projection::Query, Projection::Key, Projection::Value}) {
      const at::Tensor first = weights(are_one ? Projection::Query : which).front();
      for (const at::Tensor& weight : weights(which)) {
        firsts[weight.unsafeGetTensorImpl()] = first.unsafeGetTensorImpl();
      }
    }
  };
  model.apply(torch::nn::Module::ConstModuleApplyFunction(note));
  return firsts;
}

}  // namespace

at::Tensor orthogonalize(const at::Tensor& matrix) {
  at::Tensor x = flat_like(matrix, matrix) / (matrix.norm() + kLeastNorm);
  for (int step = 0; step < kNewtonSchulzSteps; ++step) {
    const at::Tensor gram = times(x, x.t());
    const at::Tensor polynomial = times(gram, gram).mul_(kC).add_(gram, kB);
    polynomial.diagonal().add_(kA);
    x = times(polynomial, x);
  }
  return flat_like(matrix, x);
}

Optimizer::Optimizer(const torch::nn::Module& model, const std::vector<at::Tensor>& hidden_matrices,
                     const TrainOptions& options, const std::vector<ParameterGroup>& groups)
    : options_(options) {
  const auto set_of = [](const std::vector<at::Tensor>& tensors) {
    std::set<const c10::TensorImpl*> all;
    for (const at::Tensor& tensor : tensors) {
      all.insert(tensor.unsafeGetTensorImpl());
    }
    return all;
  };
  const bool muon = options.optimizer == OptimizerKind::Muon;
  const auto for_muon = set_of(muon ? hidden_matrices : std::vector<at::Tensor>());
  auto unseen = set_of(model.parameters());  // a tied weight has two names
  TORCH_CHECK(!muon || !for_muon.empty(),
              "headwise::Trainer: Muon needs hidden_matrices, the parameters that it is to update");
  TORCH_CHECK(std::ranges::includes(unseen, for_muon),
              "headwise::Trainer: hidden_matrices must be ",
              "parameters of the model, but has a copy, a view or another model's tensor");
  const auto fused = fused_matrices(model);
  std::map<const c10::TensorImpl*, std::size_t> numbers;  // of the matrices, by their first part
  for (const auto& named : model.named_parameters()) {
    const c10::TensorImpl* own = named->unsafeGetTensorImpl();
    if (unseen.erase(own) == 0) {
      continue;
    }
    Slot& slot = slots_.emplace_back(Slot{named.key(), named.value(), for_muon.contains(own)});
    slot.matrix = slot.uses_muon && fused.contains(own)
                      ? numbers.emplace(fused.at(own), slots_.size()).first->second
                      : slots_.size();
  }
  std::ranges::stable_sort(slots_, {}, &Slot::matrix);
  make_state();
  TORCH_CHECK(!state().empty(), "headwise::Trainer: the model has no parameter to train");
  gradient_norm_ = at::zeros({}, slots_.front().parameter.options().dtype(at::kFloat));
  assign_groups(groups);
  set_schedule(1);
}

void Optimizer::assign_groups(const std::vector<ParameterGroup>& groups) {
  const auto add = [&](const ParameterGroup& group) {
    const at::Tensor zero = at::zeros({}, slots_.front().parameter.options().dtype(at::kFloat));
    groups_.push_back({group, zero, zero.clone()});
  };
  add({});
  for (const ParameterGroup& group : groups) {
    for (const double value : {group.learning_rate.value_or(0), group.weight_decay.value_or(0)}) {
      TORCH_CHECK(value >= 0 && std::isfinite(value),
                  "headwise::Trainer: a group's rate and decay must be 0 or more, but one is ",
                  value);
    }
    TORCH_CHECK(!group.parameters.empty(), "headwise::Trainer: a group has no parameter");
    for (const at::Tensor& parameter : group.parameters) {
      const auto slot = std::ranges::find_if(
          slots_, [&](const Slot& x) { return x.parameter.is_same(parameter); });
      TORCH_CHECK(slot != slots_.end(),
                  "headwise::Trainer: a group must hold parameters of the model, "
                  "but has a copy, a view or another model's tensor");
      TORCH_CHECK(slot->group == 0 || slot->group == groups_.size(),
                  "headwise::Trainer: ", slot->name, " is in two groups");
      slot->group = groups_.size();
    }
    add(group);
  }
}

void Optimizer::make_state(const std::function<bool(const std::string&)>& is_stored) {
  for (Slot& slot : slots_) {
    const at::Tensor& parameter = slot.parameter;
    if (slot.mean.defined() || !(parameter.requires_grad() || parameter.grad().defined() ||
                                 (is_stored && is_stored(slot.name + ".mean")))) {
      continue;
    }
    TORCH_CHECK(parameter.is_contiguous(), "headwise::Trainer: the parameter ", slot.name,
                " must be contiguous");
    TORCH_CHECK(!slot.uses_muon || parameter.dim() == 2,
                "headwise::Trainer: Muon needs matrices, but ", slot.name, " is ",
                parameter.sizes());
    slot.mean = at::zeros_like(parameter);
    if (!slot.uses_muon) {
      slot.variance = at::zeros_like(parameter);
      slot.steps = at::zeros({}, parameter.options().dtype(at::kFloat));
    }
  }
}

void Optimizer::set_schedule(double share) {
  for (const auto& [own, adamw_rate, muon_rate] : groups_) {
    adamw_rate.fill_(share * own.learning_rate.value_or(options_.learning_rate));
    muon_rate.fill_(share * own.learning_rate.value_or(options_.muon_rate));
  }
}

void Optimizer::step(const at::Tensor& skipped) {
  const torch::NoGradGuard no_grad;
  make_state();
  const std::vector<Slots> parts = parts_to_update();
  const auto for_each_part = [&](const auto& work) {
    if (parts.size() == 1) {
      return work(0);
    }
    ops::torch_workers().run(std::ssize(parts), [&](std::int64_t part) {
      const torch::NoGradGuard no_grad_here;  // each thread has its own mode
      const ops::OneThread one_thread;
      work(part);
    });
  };

  at::Tensor clipping;
  TORCH_CHECK(!parts.empty() || options_.clip == 0,
              "headwise::Trainer: the loss does not depend on the model");
  if (!parts.empty()) {
    std::vector<at::Tensor> norms(parts.size());
    for_each_part([&](std::int64_t part) {
      norms[part] = at::stack(at::_foreach_norm(gradients_of(parts[part])));
    });
    const at::Tensor norm = (parts.size() == 1 ? norms[0] : at::cat(norms)).norm();
    gradient_norm_.copy_(norm);
    clipping = options_.clip > 0 ? (options_.clip / (norm + 1e-6)).clamp_max(1) : clipping;
  }
  for_each_part([&](std::int64_t part) {
    if (clipping.defined()) {
      at::_foreach_mul_(gradients_of(parts[part]), clipping);
    }
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      Slots slots = parts[part];
      std::erase_if(slots, [&](const Slot* slot) { return slot->group != group; });
      step_adamw(slots, groups_[group], /*matrices=*/true, skipped);
      step_adamw(slots, groups_[group], /*matrices=*/false, skipped);
      step_muon(slots, groups_[group], skipped);
    }
  });
}

std::vector<at::Tensor> Optimizer::gradients() const {
  std::vector<at::Tensor> all;
  for (const Slots& part : parts_to_update()) {
    std::ranges::copy(gradients_of(part), std::back_inserter(all));
  }
  return all;
}

/// An operation on a small tensor does not divide among threads. So a CPU gives each thread whole
/// matrices, unless one is so large that it would hold up the others.
std::vector<Optimizer::Slots> Optimizer::parts_to_update() const {
  Slots all;
  std::int64_t total = 0;
  std::int64_t largest = 0;
  std::int64_t in_last_matrix = 0;
  bool suit_kernels = true;
  for (const Slot& slot : slots_) {
    if (slot.parameter.grad().defined()) {
      in_last_matrix = slot.parameter.numel() + (slot.continues(all) ? in_last_matrix : 0);
      all.push_back(&slot);
      total += slot.parameter.numel();
      largest = std::max(largest, in_last_matrix);
      suit_kernels = suit_kernels && ops::suits_kernel(slot.parameter);
    }
  }
  const std::int64_t workers = ops::torch_workers().count;
  if (!suit_kernels || workers == 1 ||
      largest > std::max(total / (2 * workers), kernel::l2_floats())) {
    return all.empty() ? std::vector<Slots>() : std::vector<Slots>{all};
  }
  std::vector<Slots> parts;
  std::int64_t in_last_part = total;
  for (const Slot* slot : all) {
    if (in_last_part * kernel::kTasksPerWorker * workers >= total &&
        (parts.empty() || !slot->continues(parts.back()))) {
      parts.emplace_back();
      in_last_part = 0;
    }
    parts.back().push_back(slot);
    in_last_part += slot->parameter.numel();
  }
  return parts;
}

std::vector<at::Tensor> Optimizer::gradients_of(const Slots& slots) {
  std::vector<at::Tensor> grads;
  for (const Slot* slot : slots) {
    grads.push_back(slot->parameter.grad());
  }
  return grads;
}

/// By default only matrices decay, so they and the vectors take a call each.
void Optimizer::step_adamw(const Slots& slots, const Group& group, bool matrices,
                           const at::Tensor& skipped) const {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> grads;
  std::vector<at::Tensor> means;
  std::vector<at::Tensor> variances;
  std::vector<at::Tensor> steps;
  for (const Slot* slot : slots) {
    if (!slot->uses_muon && (slot->parameter.dim() >= 2) == matrices) {
      parameters.push_back(slot->parameter);
      grads.push_back(slot->parameter.grad().contiguous());
      means.push_back(slot->mean);
      variances.push_back(slot->variance);
      steps.push_back(slot->steps);
    }
  }
  if (parameters.empty()) {
    return;
  }
  skipped.defined() ? at::_foreach_add_(steps, 1 - skipped) : at::_foreach_add_(steps, 1);
  at::_fused_adamw_(parameters, grads, means, variances, {}, steps, group.adamw_rate,
                    options_.beta1, options_.beta2,
                    group.own.weight_decay.value_or(matrices ? options_.weight_decay : 0),
                    /*eps=*/1e-8,
                    /*amsgrad=*/false, /*maximize=*/false, /*grad_scale=*/{},
                    skipped.defined() ? std::optional(skipped) : std::nullopt);
}

/// One matrix takes many small operations, so a GPU takes those of one shape as a batch.
void Optimizer::step_muon(const Slots& slots, const Group& group, const at::Tensor& skipped) const {
  std::map<std::size_t, std::int64_t> rows;  // of each matrix
  for (const Slot* slot : slots) {
    rows[slot->matrix] += slot->uses_muon ? slot->parameter.size(0) : 0;
  }
  std::map<std::array<std::int64_t, 3>, MuonBatch> batches;
  for (const Slot* slot : slots) {
    const at::Tensor& weight = slot->parameter;
    if (slot->uses_muon) {
      const MuonBatch empty{rows[slot->matrix], weight.size(1)};
      const auto apart = static_cast<std::int64_t>(weight.is_cpu() ? slot->matrix : 0);
      MuonBatch& batch =
          batches.try_emplace({empty.rows, empty.columns, apart}, empty).first->second;
      batch.weights.push_back(weight);
      batch.grads.push_back(weight.grad());
      batch.means.push_back(slot->mean);
    }
  }
  // A gradient that equals the mean leaves the mean as it is, and a rate of 0 the weights.
  const at::Tensor is_skipped = skipped.defined() && !batches.empty() ? skipped > 0 : at::Tensor();
  const at::Tensor rate = is_skipped.defined() ? group.muon_rate * (1 - skipped) : group.muon_rate;
  for (auto& [shape, batch] : batches) {
    if (is_skipped.defined()) {
      batch.grads = batch.split(at::where(is_skipped, at::cat(batch.means), at::cat(batch.grads)));
    }
    update_with_muon(batch, rate, options_.muon_momentum,
                     group.own.weight_decay.value_or(options_.weight_decay));
  }
}

StateDict Optimizer::state() const {
  StateDict state;
  for (const Slot& slot : slots_) {
    for (const auto& [name, tensor] :
         {std::pair{".mean", slot.mean}, {".variance", slot.variance}, {".steps", slot.steps}}) {
      if (tensor.defined()) {
        state[slot.name + name] = tensor;
      }
    }
  }
  return state;
}

}  // namespace headwise::train
