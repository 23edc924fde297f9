// A node of the autograd graph, attached as LibTorch's own operators attach theirs. Unlike a
// `torch::autograd::Function`, it can be used beside forward mode and under `torch.func`.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace headwise::ops {

/// Any of them may be undefined.
using Tensors = std::vector<at::Tensor>;

/// Gives a gradient for each input that is `needed`. At least one of `grads` is defined.
using BackwardRule = std::function<Tensors(const Tensors& saved, const Tensors& grads,
                                           const std::vector<bool>& needed)>;

bool records_gradients(at::TensorList inputs);

/// Whether `x` is a dual tensor of forward-mode differentiation.
inline bool has_tangent(const at::Tensor& x) {
  return x.defined() && x._fw_grad(/*level=*/0).defined();
}

/// Returns `outputs` as the results of one operation on `inputs`. Autograd keeps `saved`, and
/// notices if one is changed before the backward pass. Save an output only as its `detach()`.
Tensors attach_node(const char* name, const Tensors& inputs, Tensors outputs, const Tensors& saved,
                    BackwardRule rule);

}  // namespace headwise::ops
