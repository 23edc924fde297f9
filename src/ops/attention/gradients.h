// Ties the fast backends into autograd. They give first derivatives only: a backward pass that
// is itself being recorded goes through the reference instead.
#pragma once

#include <functional>
#include <vector>

#include "ops/attention/call.h"

namespace headwise::ops {

/// A backend that has a backward pass of its own.
struct Passes {
  /// The output, then whatever else `backward` needs.
  std::function<std::vector<at::Tensor>(const Call&)> forward;
  std::function<Trainables(const Call&, const std::vector<at::Tensor>& results,
                           const at::Tensor& grad_out, const Wanted&)>
      backward;
};

at::Tensor run_with_gradients(const Call& call, const Passes& passes);

/// The `wanted` gradients of `function(call)`. They are differentiable if grad mode is on.
Trainables differentiate(const std::function<at::Tensor(const Call&)>& function, const Call& call,
                         const at::Tensor& grad_out, const Wanted& wanted);

}  // namespace headwise::ops
