// Ties a layer's kernels into autograd. They give only first derivatives of plain tensors, so each
// layer also has a formula in LibTorch's operators, which gives all others.
#pragma once

#include "ops/cpu.h"

namespace headwise::ops {

/// Whether the CPU's kernels can take all of `inputs` that are defined.
bool suit_kernels(at::TensorList inputs);

/// `x` in dense memory, unseen by autograd; or undefined.
at::Tensor dense(const at::Tensor& x);

/// Null if `x` is undefined.
inline float* floats_of(const at::Tensor& x) { return x.defined() ? x.data_ptr<float>() : nullptr; }

using Formula = std::function<Tensors(const Tensors& inputs)>;

struct Layer {
  const char* name;
  Tensors inputs;
  /// Computed again and differentiated, wherever `backward` cannot serve.
  Formula formula;
  /// Its saved tensors are `inputs`, and then `kept`.
  BackwardRule backward;
  Tensors kept;
  /// The inputs whose values no gradient depends on. They are not saved.
  std::vector<bool> unread;
};

/// Returns `outputs`, which a kernel computed, as the results of `layer`.
Tensors attach_layer(Layer layer, Tensors outputs);

}  // namespace headwise::ops
