#include "ops/attention/backends/blocks.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include "ops/attention/gradients.h"

namespace headwise::ops {
namespace {

struct Block {
  Range queries;
  Range keys;
};

/// The part of `keys` that may share a segment with one of `queries`, in any sequence.
Range keys_of_same_segments(const at::Tensor& segments, Range queries, Range keys) {
  const auto [lowest, highest] =
      segments.slice(1, queries.begin, queries.end).aminmax(1, /*keepdim=*/true);
  const at::Tensor near = ((segments >= lowest) & (segments <= highest)).any(0).nonzero();
  return keys.within({near.min().item<std::int64_t>(), near.max().item<std::int64_t>() + 1});
}

/// The blocks that see any key.
std::vector<Block> blocks_of(const Call& call, std::int64_t block_queries) {
  std::vector<Block> blocks;
  for (std::int64_t index = 0; index * block_queries < call.queries(); ++index) {
    const Range queries = kernel::nth_range(index, block_queries, call.queries());
    Range keys = Range{0, call.keys()}.within({queries.begin + call.query_offset - call.reach_back,
                                               queries.end + call.query_offset + call.reach_ahead});
    if (call.key_segments.defined() && call.q.is_cpu()) {  // a GPU must not wait to be read
      keys = keys_of_same_segments(call.key_segments, queries, keys);
    }
    if (!keys.empty()) {
      blocks.push_back({queries, keys});
    }
  }
  return blocks;
}

at::Tensor rows_of(const at::Tensor& x, Range queries) {
  return x.slice(2, queries.begin, queries.end);
}

}  // namespace

at::Tensor attention_in_blocks(const Call& call, std::int64_t block_queries,
                               const std::function<at::Tensor(const Call&)>& attend) {
  const std::vector<Block> blocks = blocks_of(call, block_queries);

  const auto forward = [=](const Call& whole) {
    const at::Tensor out = at::zeros(
        {whole.batch(), whole.heads(), whole.queries(), whole.v.size(3)}, whole.q.options());
    for (const auto& [queries, keys] : blocks) {
      rows_of(out, queries).copy_(attend(whole.block(queries, keys)));
    }
    return std::vector{out};
  };

  const auto backward = [=](const Call& whole, const std::vector<at::Tensor>& /*results*/,
                            const at::Tensor& grad_out, const Wanted& wanted) {
    Trainables sums = whole.trainables();
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sums[i] = wanted[i] ? at::zeros(sums[i].sizes(), whole.q.options().dtype(whole.sum_type()))
                          : at::Tensor();
    }
    for (const auto& [queries, keys] : blocks) {
      const Trainables grads =
          differentiate(attend, whole.block(queries, keys), rows_of(grad_out, queries), wanted);
      const Trainables targets = whole.with(sums).block(queries, keys).trainables();
      for (std::size_t i = 0; i < sums.size(); ++i) {
        if (wanted[i]) {
          targets[i].add_(grads[i]);
        }
      }
    }
    return sums;
  };

  return run_with_gradients(call, {forward, backward});
}

}  // namespace headwise::ops
