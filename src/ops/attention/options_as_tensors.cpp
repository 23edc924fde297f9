#include "ops/attention/options_as_tensors.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "kernel/dropout.h"

namespace headwise::ops {
namespace {

using kernel::Dropout;

at::Tensor indices(const Call& call, std::int64_t first, std::int64_t count) {
  return at::arange(first, first + count, call.q.options().dtype(at::kLong));
}

at::Tensor query_positions(const Call& call) {
  const at::Tensor positions =
      call.has_any_size() ? call.query_positions : indices(call, call.query_offset, call.queries());
  return positions.view_symint({1, 1, call.q.sym_size(2), 1});
}

at::Tensor key_positions(const Call& call) {
  return at::arange(call.k.sym_size(2), call.q.options().dtype(at::kLong));
}

/// int64 stands in for uint64, so a shift must clear the bits that the sign fills in.
at::Tensor shift_right(const at::Tensor& x, int bits) {
  return x.bitwise_right_shift(bits) & static_cast<std::int64_t>(UINT64_MAX >> bits);
}

at::Tensor dropout_codes(const at::Tensor& seed, const at::Tensor& counters) {
  at::Tensor x = seed + counters * static_cast<std::int64_t>(Dropout::kCounterStep);
  x = (x ^ shift_right(x, 30)) * static_cast<std::int64_t>(Dropout::kFirstCodeFactor);
  x = (x ^ shift_right(x, 27)) * static_cast<std::int64_t>(Dropout::kSecondCodeFactor);
  return shift_right(x, 32).to(at::kInt);
}

}  // namespace

at::Tensor hidden_keys(const Call& call) {
  at::Tensor hidden;
  const auto hide = [&](const at::Tensor& more) {
    hidden = hidden.defined() ? hidden | more : more;
  };
  if (call.hides_ahead()) {
    hide(key_positions(call) > query_positions(call) + call.reach_ahead);
  }
  if (call.hides_behind()) {
    hide(key_positions(call) < query_positions(call) - call.reach_back);
  }
  if (call.mask.defined()) {
    hide(~call.mask);
  }
  if (call.key_mask.defined()) {
    hide(~call.key_mask.unsqueeze(1).unsqueeze(1));
  }
  if (call.key_segments.defined()) {
    hide((call.query_segments.unsqueeze(2) != call.key_segments.unsqueeze(1)).unsqueeze(1));
  }
  return hidden;
}

at::Tensor total_bias(const Call& call) {
  at::Tensor bias = call.bias.defined() ? call.bias.to(call.sum_type()) : at::Tensor();
  if (!call.alibi.defined()) {
    return bias;
  }
  const at::Tensor distance = (query_positions(call) - key_positions(call)).abs();
  const at::Tensor alibi = -call.alibi.view({1, -1, 1, 1}) * distance;
  return bias.defined() ? bias + alibi : alibi;
}

at::Tensor dropped_weights(const Call& call) {
  const at::Tensor heads =
      indices(call, 0, call.batch() * call.heads()).view({call.batch(), call.heads(), 1});
  const at::Tensor rows =
      heads * call.all_queries + indices(call, call.first_query, call.queries());
  const at::Tensor keys = indices(call, call.first_key, call.keys());

  // int32 stands in for uint32.
  at::Tensor x =
      dropout_codes(call.seed, 2 * rows).unsqueeze(-1) ^ dropout_codes(call.seed, 2 * keys + 1);
  x *= std::int64_t{Dropout::kFirstFactor};
  x = x ^ (x.bitwise_right_shift(Dropout::kShift) & std::int64_t{UINT32_MAX >> Dropout::kShift});
  x *= std::int64_t{Dropout::kSecondFactor};
  return x < Dropout{.rate = call.dropout}.threshold();
}

at::Tensor without_padding(const Call& call, const at::Tensor& x) {
  return call.key_mask.defined() ? x.masked_fill(~call.key_mask.unsqueeze(1).unsqueeze(-1), 0) : x;
}

at::Tensor repeat_kv_heads(const Call& call, const at::Tensor& x) {
  const std::int64_t group = call.heads() / call.kv_heads();
  return group == 1 ? x : x.repeat_interleave(group, 1);
}

at::Tensor for_each_query_head(const Call& call, const at::Tensor& x) {
  return x.defined() ? repeat_kv_heads(call, without_padding(call, x).to(call.sum_type())) : x;
}

}  // namespace headwise::ops
