// The passes of any backend, in the form that a compiler needs. They share nothing but tensors,
// and each result has memory of its own, in a layout that is known beforehand.
//
// A call without values gives the weights. `backend` may be `Auto`.
#pragma once

#include "ops/attention/call.h"
#include "ops/node.h"

namespace headwise::ops {

/// The results of the passes below, uninitialized. Sizes may be symbolic.
Tensors empty_forward_results(const Call& call);
Trainables empty_backward_results(const CallTensors& call, const Wanted& wanted);

/// The output, and the softmax's normalizers [B,H,L,2], which only the flash backend fills in.
Tensors compiled_forward(Call call, Backend backend);

/// The other backends compute the forward pass again.
Trainables compiled_backward(Call call, Backend backend, const Tensors& results,
                             const at::Tensor& grad_out, const Wanted& wanted);

at::Tensor compiled_tangent(const Call& call, const Trainables& tangents);

}  // namespace headwise::ops
