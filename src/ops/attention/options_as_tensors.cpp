#include "ops/attention/options_as_tensors.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "ops/attention/expanded.h"
#include "ops/dropout_pattern.h"

namespace headwise::ops {
namespace {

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

/// Counts up at the start of each range and down at its end, so the work does not grow with R.
at::Tensor outside_ranges(const Call& call) {
  const c10::SymInt keys = call.k.sym_size(2);
  const at::Tensor ranges =
      call.key_ranges.clamp(call.first_key, keys + call.first_key) - call.first_key;
  const at::Tensor begins = ranges.select(4, 0);
  const at::Tensor ends = ranges.select(4, 1);
  const at::Tensor ones = (begins < ends).to(at::kInt);
  const at::Tensor zeros =
      ones.new_zeros_symint({ones.sym_size(0), ones.sym_size(1), ones.sym_size(2), keys + 1});
  const at::Tensor steps =
      zeros.scatter_add(3, at::cat({begins, ends}, 3), at::cat({ones, -ones}, 3));
  return steps.cumsum(3, at::kInt).narrow_symint(3, 0, keys) == 0;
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
    hide(~without_repeats(call.mask));
  }
  if (call.key_mask.defined()) {
    hide(~call.key_mask.unsqueeze(1).unsqueeze(1));
  }
  if (call.key_segments.defined()) {
    hide((call.segments_of_queries().unsqueeze(2) != call.key_segments.unsqueeze(1)).unsqueeze(1));
  }
  if (call.key_ranges.defined()) {
    hide(outside_ranges(call));
  }
  return hidden;
}

Diagonals::Diagonals(const Call& call) : queries_(call.q.sym_size(2)), keys_(call.k.sym_size(2)) {
  const at::TensorOptions integers = call.q.options().dtype(at::kLong);
  const std::int64_t reach = fixed(call.relative_bias.sym_size(1)) / 2;
  const at::Tensor first_position = query_positions(call).slice(2, 0, 1).sum() + call.alibi_gap;
  const at::Tensor ahead = at::arange(-queries_, keys_, integers) - first_position;
  entries_ = (ahead + reach).clamp(0, 2 * reach);
  of_scores_ = (key_positions(call) + at::arange(queries_, 0, -1, integers).unsqueeze(1)).flatten();
}

at::Tensor Diagonals::spread(const at::Tensor& table) const {
  return table.index_select(1, entries_)
      .index_select(1, of_scores_)
      .view_symint({1, table.sym_size(0), queries_, keys_});
}

at::Tensor Diagonals::summed_like(const at::Tensor& table, const at::Tensor& scores) const {
  const at::Tensor by_diagonal = scores.new_zeros_symint({table.sym_size(0), queries_ + keys_})
                                     .index_add(1, of_scores_, scores.sum(0).flatten(1));
  return scores.new_zeros_symint(table.sym_sizes()).index_add(1, entries_, by_diagonal);
}

at::Tensor total_bias(const Call& call) {
  at::Tensor total;
  const auto add = [&](const at::Tensor& term) { total = total.defined() ? total + term : term; };
  if (call.bias.defined()) {
    add(without_repeats(call.bias).to(call.sum_type()));
  }
  if (call.relative_bias.defined()) {
    add(Diagonals(call).spread(call.relative_bias));
  }
  if (call.alibi.defined()) {
    add(-call.alibi.view({1, -1, 1, 1}) * (query_positions(call) - key_positions(call)).abs());
  }
  return total;
}

at::Tensor dropped_weights(const Call& call) {
  const at::Tensor heads =
      indices(call, 0, call.batch() * call.heads()).view({call.batch(), call.heads(), 1});
  const at::Tensor rows =
      heads * call.all_queries + indices(call, call.first_query, call.queries());
  const at::Tensor keys = indices(call, call.first_key, call.keys());
  return dropped_elements(call.seed, call.dropout, rows, keys);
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
