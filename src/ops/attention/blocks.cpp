#include "ops/attention/blocks.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "ops/attention/derivatives.h"
#include "ops/attention/heads.h"

namespace headwise::ops {
namespace {

// A block of the tangent holds about five tensors of this many scores. Fewer, larger launches
// suit a GPU. Below the least number of queries, the time would go into reading keys and values.
constexpr std::int64_t kCpuBlockScores = std::int64_t{1} << 21;
constexpr std::int64_t kGpuBlockScores = std::int64_t{1} << 26;
constexpr std::int64_t kLeastBlockQueries = 32;

/// From the least of `begins` to the largest of `ends`.
Range span_of(const at::Tensor& begins, const at::Tensor& ends) {
  return begins.numel() == 0
             ? Range{}
             : Range{begins.min().item<std::int64_t>(), ends.max().item<std::int64_t>()};
}

/// The part of `keys` that segments and ranges may leave to the queries of `rows`, in any sequence.
Range keys_near(const Call& rows, Range keys) {
  if (const at::Tensor& segments = rows.key_segments; segments.defined()) {
    const auto [lowest, highest] = rows.query_segments.aminmax(1, /*keepdim=*/true);
    const at::Tensor near = ((segments >= lowest) & (segments <= highest)).any(0).nonzero();
    keys = keys.within(span_of(near, near + 1));
  }
  if (rows.key_ranges.defined()) {
    const std::vector<at::Tensor> sides = rows.key_ranges.clamp(0, rows.keys()).unbind(4);
    const at::Tensor has_keys = sides[0] < sides[1];
    keys = keys.within(span_of(sides[0].masked_select(has_keys), sides[1].masked_select(has_keys)));
  }
  return keys;
}

}  // namespace

std::vector<Block> blocks_of(const Call& call, std::int64_t block_queries) {
  std::vector<Block> blocks;
  for (std::int64_t index = 0; index * block_queries < call.queries(); ++index) {
    const Range queries = kernel::nth_range(index, block_queries, call.queries());
    Range keys = Range{0, call.keys()}.within({queries.begin + call.query_offset - call.reach_back,
                                               queries.end + call.query_offset + call.reach_ahead});
    if (call.q.is_cpu()) {  // a GPU must not wait to be read
      keys = keys_near(call.block(queries, {0, call.keys()}), keys);
    }
    if (!keys.empty() || call.gives_lse()) {
      blocks.push_back({queries, keys.empty() ? Range{} : keys});
    }
  }
  return blocks;
}

at::Tensor tangent_in_blocks(const Call& call, const Trainables& tangents) {
  if (!call.v.defined() || call.q.numel() == 0 || call.k.numel() == 0) {
    return reference_tangent(call, tangents);
  }
  const std::int64_t scores = call.q.is_cpu() ? kCpuBlockScores : kGpuBlockScores;
  const std::int64_t block_queries =
      std::max(kLeastBlockQueries, scores / (call.batch() * call.heads() * call.keys()));
  const at::Tensor out = empty_heads_like(call.q, call.result_width(), call.result_type()).zero_();
  for (const auto& [queries, keys] : blocks_of(call, block_queries)) {
    rows_of(out, queries)
        .copy_(reference_tangent(call.block(queries, keys),
                                 call.with(tangents).block(queries, keys).trainables()));
  }
  return out;
}

}  // namespace headwise::ops
