#include "ops/layers/fused.h"

#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

#include "ops/autocast.h"

namespace headwise::ops {
namespace {

Tensors formula_gradients(const Formula& formula, Tensors inputs, const Tensors& grads,
                          const std::vector<bool>& needed) {
  const bool is_recorded = at::GradMode::is_enabled();
  const at::AutoGradMode grad_mode(true);
  const AutocastScope types_are_settled(at::kCPU, std::nullopt);
  Tensors targets;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (needed[i]) {  // a node of its own, since one input may come from another
      inputs[i] = targets.emplace_back(inputs[i].view_as(inputs[i]));
    }
  }
  Tensors roots;
  Tensors root_grads;
  const Tensors outputs = formula(inputs);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (grads[i].defined() && outputs[i].requires_grad()) {
      roots.push_back(outputs[i]);
      root_grads.push_back(grads[i]);
    }
  }
  Tensors gradients(inputs.size());
  if (!roots.empty()) {
    const Tensors found = torch::autograd::grad(roots, targets, root_grads, is_recorded,
                                                is_recorded, /*allow_unused=*/true);
    for (std::size_t i = 0, next = 0; i < inputs.size(); ++i) {
      gradients[i] = needed[i] ? found[next++] : at::Tensor();
    }
  }
  return gradients;
}

}  // namespace

bool suit_kernels(at::TensorList inputs) {
  return !autocast_is_on(at::kCPU) && std::ranges::all_of(inputs, [](const at::Tensor& x) {
    return !x.defined() || suits_kernel(x);
  });
}

at::Tensor dense(const at::Tensor& x) {
  return !x.defined() || x.is_contiguous() ? x : x.detach().contiguous();
}

Tensors attach_layer(const char* name, const Tensors& inputs, Tensors outputs, const Tensors& kept,
                     BackwardRule kernels, Formula formula) {
  if (!records_gradients(inputs)) {
    return outputs;
  }
  Tensors saved = inputs;
  saved.insert(saved.end(), kept.begin(), kept.end());
  auto rule = [kernels = std::move(kernels), formula = std::move(formula)](
                  const Tensors& saved, Tensors grads, const std::vector<bool>& needed) {
    if (at::GradMode::is_enabled() || !suit_kernels(grads)) {
      return formula_gradients(formula, {saved.begin(), saved.begin() + std::ssize(needed)}, grads,
                               needed);
    }
    std::ranges::transform(grads, grads.begin(), dense);
    Tensors gradients = kernels(saved, grads, needed);
    for (std::size_t i = 0; i < needed.size(); ++i) {
      gradients[i] = needed[i] ? gradients[i] : at::Tensor();
    }
    return gradients;
  };
  return attach_node(name, inputs, std::move(outputs), saved, std::move(rule));
}

}  // namespace headwise::ops
