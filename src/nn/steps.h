// The steps around the attention call that the modules share.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "headwise/nn/key_value_cache.h"
#include "headwise/ops/attention.h"
#include "headwise/ops/rotary.h"

namespace headwise::nn {

/// `call` with its own dropout, else the module's, or none in evaluation mode.
AttentionOptions with_dropout(AttentionOptions call, bool training, double module_dropout = 0);

/// Throws unless the input is [B,L,width] or [L,width], with the weight's type and device.
void check_input(const char* module, const char* name, const at::Tensor& input,
                 const at::Tensor& weight);

/// Throws unless the three hold the same sequences, and `key` and `value` the same tokens.
void check_together(const char* module, const at::Tensor& query, const at::Tensor& key,
                    const at::Tensor& value);

/// `input` with zeros for any NaN or infinity in its padding. Attention ignores padding, but
/// a projection's weight gradient would multiply it by 0 and get NaN.
at::Tensor with_finite_padding(const at::Tensor& input, const at::Tensor& key_mask);

/// The optional steps between the projections and the scores.
struct QueryKeySteps {
  bool qk_norm;
  std::optional<RotaryOptions> rotary;

  /// `cache` holds the tokens that these continue, or is null.
  void apply(at::Tensor& q, at::Tensor& k, const AttentionOptions& call,
             const KeyValueCache* cache = nullptr) const;
};

}  // namespace headwise::nn
