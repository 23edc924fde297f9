// Ties a layer's kernels into autograd. They give only first derivatives of plain float32 tensors,
// so each layer also has a formula in LibTorch's operators, which gives all others.
#pragma once

#include "ops/cpu.h"

namespace headwise::ops {

/// Whether the kernels can take all of `inputs` that are defined.
bool suit_kernels(at::TensorList inputs);

/// `x` in dense memory, unseen by autograd; or undefined.
at::Tensor dense(const at::Tensor& x);

/// Null if `x` is undefined.
inline float* floats_of(const at::Tensor& x) { return x.defined() ? x.data_ptr<float>() : nullptr; }

using Formula = std::function<Tensors(const Tensors& inputs)>;

/// As `attach_node`. `kernels` gets `inputs` and then `kept` as its saved tensors, and dense
/// gradients. Where it cannot serve, `formula` is computed again and differentiated.
Tensors attach_layer(const char* name, const Tensors& inputs, Tensors outputs, const Tensors& kept,
                     BackwardRule kernels, Formula formula);

}  // namespace headwise::ops
