// The checks on what a module is called with.
#pragma once

#include <torch/nn/modules/linear.h>

#include "headwise/ops/attention.h"

namespace headwise::nn {

/// `call` with its own dropout, else the module's, or none in evaluation mode.
AttentionOptions with_dropout(AttentionOptions call, bool training, double module_dropout = 0);

/// Each tensor is [B,length,width] or [length,width]. `value` may be undefined.
struct Inputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  AttentionOptions call;
};

/// Throws unless the inputs suit one another and the `layers` that project them. In the result
/// their padding is finite, and those that were one tensor still are.
Inputs checked_inputs(const char* module, const Inputs& given,
                      const std::array<torch::nn::Linear, 3>& layers);

}  // namespace headwise::nn
