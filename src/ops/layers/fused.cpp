#include "ops/layers/fused.h"

#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

#include "ops/autocast.h"

namespace headwise::ops {
namespace {

Tensors formula_gradients(const Formula& formula, Tensors inputs, const Tensors& grads,
                          const std::vector<bool>& needed, at::DeviceType device) {
  const bool is_recorded = at::GradMode::is_enabled();
  const at::AutoGradMode grad_mode(true);
  const AutocastScope types_are_settled(device, std::nullopt);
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

Tensors attach_layer(Layer layer, Tensors outputs) {
  if (!records_gradients(layer.inputs)) {
    return outputs;
  }
  const Tensors inputs = std::move(layer.inputs);
  Tensors saved = std::move(layer.kept);
  saved.insert(saved.begin(), inputs.begin(), inputs.end());
  std::vector<std::pair<std::size_t, at::DimVector>> unread;
  for (std::size_t i = 0; i < layer.unread.size(); ++i) {
    if (layer.unread[i]) {
      unread.emplace_back(i, std::exchange(saved[i], {}).sizes());
    }
  }
  const char* name = layer.name;
  auto rule = [layer = std::move(layer), unread, like = outputs[0].options()](
                  const Tensors& saved, const Tensors& grads, const std::vector<bool>& needed) {
    const auto is_fit = [](const at::Tensor& x) { return !x.defined() || is_plain(x); };
    const at::DeviceType device = like.device().type();
    if (at::GradMode::is_enabled() || autocast_is_on(device) ||
        !std::ranges::all_of(grads, is_fit)) {
      Tensors values(saved.begin(), saved.begin() + std::ssize(needed));
      for (const auto& [i, sizes] : unread) {
        values[i] = at::zeros(sizes, like).requires_grad_();
      }
      return formula_gradients(layer.formula, values, grads, needed, device);
    }
    Tensors gradients = layer.backward(saved, grads, needed);
    for (std::size_t i = 0; i < needed.size(); ++i) {
      gradients[i] = needed[i] ? gradients[i] : at::Tensor();
    }
    return gradients;
  };
  return attach_node(name, inputs, std::move(outputs), saved, std::move(rule));
}

}  // namespace headwise::ops
