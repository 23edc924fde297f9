// The reference backend: attention in plain tensor operations, on any device.
#pragma once

#include "ops/attention/call.h"

namespace headwise::ops {

/// Each step's result, in `call.sum_type()`.
struct FormulaSteps {
  at::Tensor scores;   // [B,H,L,S], with -inf for hidden keys
  at::Tensor weights;  // [B,H,L,S], before dropout
  at::Tensor output;   // [B,H,L,Dv], if the call has values
};

/// softmax(Q K^T / sqrt(d_k)) V, with the call's options around each step.
FormulaSteps formula(const Call& call);

/// The call's result, from those steps.
at::Tensor result_of(const Call& call, const FormulaSteps& steps);

inline at::Tensor reference_attention(const Call& call) { return result_of(call, formula(call)); }

}  // namespace headwise::ops
