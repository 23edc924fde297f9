// The derivatives of the reference formula, in plain tensor operations. Like it they build the
// L x S matrix, and can themselves be differentiated and batched to any depth.
//
// The result that they differentiate is the call's, whichever that is.
// An undefined tangent stands for zeros.
#pragma once

#include "ops/attention/call.h"

namespace headwise::ops {

/// How the result changes as the inputs move along `tangents`.
at::Tensor reference_tangent(const Call& call, const Trainables& tangents);

/// The gradients, in the shapes and types of `like`. None is computed where that is undefined.
Trainables reference_gradients(const Call& call, const at::Tensor& grad_out,
                               const Trainables& like);

/// How those gradients change as the inputs move along `tangents`. The Hessian is symmetric, so
/// this is also the gradient of either function above with respect to the inputs.
Trainables hessian_product(const Call& call, const at::Tensor& grad_out, const Trainables& tangents,
                           const Trainables& like);

}  // namespace headwise::ops
