#include "ops/attention/backends/torch_blocks.h"

#include <ATen/ops/zeros.h>

#include "ops/attention/passes.h"

namespace headwise::ops {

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

  return recorded_forward({forward, backward}, call)[0];
}

}  // namespace headwise::ops
