// Autocast casts each weight, and then each gradient, in a launch of its own. A small model's step
// on a GPU is mostly launches.
#pragma once

#include <unordered_map>

#include "ops/node.h"

namespace headwise::ops {

/// Casts float32 `weights` of one GPU to autocast's type in one operation, and their gradients back
/// in another. Until the end of the scope, `linear` on this thread takes the copies.
class CastWeights {
 public:
  /// Whether a scope would cast a weight like this one.
  static bool takes(const at::Tensor& weight);
  /// The present scope's copy, or else `weight`.
  static at::Tensor of(const at::Tensor& weight);

  explicit CastWeights(Tensors weights);
  ~CastWeights();
  CastWeights(const CastWeights&) = delete;
  CastWeights& operator=(const CastWeights&) = delete;

 private:
  std::unordered_map<const c10::TensorImpl*, at::Tensor> copies_;
  const CastWeights* outer_;
};

}  // namespace headwise::ops
