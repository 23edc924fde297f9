// The rules for what a module is called with. The Python modules share those on tensors.
#pragma once

#include <torch/nn/modules/linear.h>

#include "headwise/ops/attention.h"

namespace headwise::nn {

/// `call` with its own dropout, else the module's, or none in evaluation mode.
AttentionOptions with_dropout(AttentionOptions call, bool training, double module_dropout = 0);

/// For cross-attention, whose queries must not take the numbers of the keys.
void refuse_segments(const char* module, const AttentionOptions& call);

/// Attention ignores padding, but a projection's weight gradient would multiply a NaN or an
/// infinity there by 0, and get NaN. This makes them zeros.
at::Tensor with_finite_padding(const at::Tensor& input, const at::Tensor& key_mask);

/// A multi-head module's option `name`, as `attention` takes it beside [B,H,L,D] inputs.
/// `batched` is whether the module's own inputs have a batch dimension.
at::Tensor for_all_heads(std::string_view name, const at::Tensor& option, bool batched);

/// The same option cut down to one head, if it has a dimension for the heads.
at::Tensor for_one_head(std::string_view name, const at::Tensor& option, std::int64_t head,
                        std::int64_t heads);

/// `call` with `change(name, tensor)` in place of each tensor that it has.
template <class Change>
AttentionOptions with_each_tensor(AttentionOptions call, const Change& change) {
  for (const auto& [name, tensor] : {std::pair{"mask", &call.mask()},
                                     {"key_mask", &call.key_mask()},
                                     {"segments", &call.segments()},
                                     {"query_segments", &call.query_segments()},
                                     {"key_ranges", &call.key_ranges()},
                                     {"relative_bias", &call.relative_bias()},
                                     {"bias", &call.bias()},
                                     {"alibi", &call.alibi()},
                                     {"sinks", &call.sinks()}}) {
    if (tensor->defined()) {
      *tensor = change(name, *tensor);
    }
  }
  return call;
}

/// Throws unless `input` is [B,length,width] or [length,width], and suits the type and the device
/// of a `weight` of the module.
void check_input(const char* module, const char* name, const at::Tensor& input, std::int64_t width,
                 const at::Tensor& weight);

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
