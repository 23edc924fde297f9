// Ties a fast backend into autograd, in reverse and in forward mode. Its passes give the first
// derivatives, in memory linear in the length, and derivatives.h gives theirs.
#pragma once

#include <functional>

#include "ops/attention/blocks.h"
#include "ops/node.h"

namespace headwise::ops {

struct Passes {
  /// The output, then whatever else `backward` needs.
  std::function<Tensors(const Call&)> forward;
  std::function<Trainables(const Call&, const Tensors& results, const at::Tensor& grad_out,
                           const Wanted&)>
      backward;
  std::function<at::Tensor(const Call&, const Trainables& tangents)> tangent = tangent_in_blocks;

  /// Given only where the passes are operators of LibTorch's dispatcher, whose autograd kernels
  /// are the three functions below. Sizes may then be symbolic, so a call has no settings until
  /// this fills them in.
  std::function<Call(const CallTensors&)> with_settings;

  /// Whether `backward` takes a bias that is broadcast, and gives its gradient in that shape.
  bool broadcasts_bias = false;

  bool are_operators() const { return static_cast<bool>(with_settings); }
};

/// Each runs its pass as one differentiable operation.
Tensors recorded_forward(const Passes& passes, const Call& call);
Trainables recorded_backward(const Passes& passes, const Call& call, const Tensors& results,
                             const at::Tensor& grad_out, const Wanted& wanted);
at::Tensor recorded_tangent(const Passes& passes, const Call& call, const Trainables& tangents);

/// The `wanted` gradients of `function(call)`, which is computed again under autograd.
Trainables differentiate(const std::function<at::Tensor(const Call&)>& function, const Call& call,
                         const at::Tensor& grad_out, const Wanted& wanted);

/// From a list of just the `wanted` tensors to a place for each trainable.
Trainables spread(const Tensors& found, const Wanted& wanted);

}  // namespace headwise::ops
