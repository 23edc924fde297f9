#include "ops/attention/portable.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "ops/attention/heads.h"
#include "ops/attention/options_as_tensors.h"
#include "ops/attention/reference.h"
#include "ops/autocast.h"

namespace headwise::ops {
namespace {

/// Other runtimes know this operator, and have kernels of their own for it.
at::Tensor as_one_operator(const Call& call, bool is_top_left) {
  const auto attend = [&](const std::optional<at::Tensor>& mask, bool is_causal) {
    return at::scaled_dot_product_attention(call.q,
                                            repeat_kv_heads(call, without_padding(call, call.k)),
                                            repeat_kv_heads(call, without_padding(call, call.v)),
                                            mask, call.dropout, is_causal, call.scale);
  };
  if (call.features.are_within({Feature::Dropout}) && !call.hides_behind() &&
      (is_top_left || !call.hides_ahead())) {
    return attend({}, call.hides_ahead());
  }
  // Runtimes differ in what they make of a row that sees nothing.
  const at::Tensor hidden = hidden_keys(call);
  const at::Tensor blind = hidden.all(-1, /*keepdim=*/true);
  return attend(~hidden | blind, false).masked_fill(blind, 0);
}

/// With LibTorch's dropout in place of the kernels' hash.
at::Tensor as_the_formula(const Call& call) {
  FormulaSteps steps = formula(call.without_values());
  steps.output = at::dropout(steps.weights, call.dropout, /*train=*/call.dropout > 0)
                     .matmul(for_each_query_head(call, call.v));
  return result_of(call, steps);
}

}  // namespace

at::Tensor portable_attention(Call call, const c10::SymInt& query_offset) {
  using enum Feature;
  const at::Tensor& q = call.q;
  const AutocastScope keep_types(q.device().type(), std::nullopt);
  call.query_positions =
      at::arange(query_offset, query_offset + q.sym_size(2), q.options().dtype(at::kLong));
  if (!call.v.defined()) {
    return reference_attention(call);
  }
  // ONNX takes the root of the scale.
  const at::Tensor out =
      call.features.are_within({Mask, KeyMask, Segments, QuerySegments, KeyRanges, Dropout}) &&
              call.scale > 0
          ? as_one_operator(call, query_offset.maybe_as_int() == 0)
          : as_the_formula(call);
  // In the kernels' order, since the caller may take a view.
  const std::int64_t other = has_heads_side_by_side(q) ? 2 : 1;
  return out.transpose(1, other).clone(at::MemoryFormat::Contiguous).transpose(1, other);
}

}  // namespace headwise::ops
