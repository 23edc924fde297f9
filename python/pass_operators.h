// Attention as operators that `torch.compile` and `torch.func` can follow.
#pragma once

#include <string>

#include "ops/attention/call.h"

namespace headwise::python {

/// The options that are not tensors, as the caller gave them.
struct Scalars {
  std::optional<double> scale;
  bool causal = false;
  std::optional<c10::SymInt> query_offset;
  std::optional<c10::SymInt> window;
  std::optional<double> softcap;
  double dropout = 0;
  std::string backend;

  /// `tensors` with these added. Symbolic numbers become fixed.
  AttentionOptions added_to(AttentionOptions tensors) const;
};

/// Calls the forward operator, and gives the output or, without values, the weights.
at::Tensor attention_as_operators(const ops::CallTensors& tensors, const Scalars& scalars);

}  // namespace headwise::python
