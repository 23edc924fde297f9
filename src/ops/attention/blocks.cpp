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

/// The part of `keys` that may share a segment with one of `queries`, in any sequence.
Range keys_of_same_segments(const at::Tensor& segments, Range queries, Range keys) {
  const auto [lowest, highest] =
      segments.slice(1, queries.begin, queries.end).aminmax(1, /*keepdim=*/true);
  const at::Tensor near = ((segments >= lowest) & (segments <= highest)).any(0).nonzero();
  return keys.within({near.min().item<std::int64_t>(), near.max().item<std::int64_t>() + 1});
}

}  // namespace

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

at::Tensor tangent_in_blocks(const Call& call, const Trainables& tangents) {
  if (!call.v.defined() || call.q.numel() == 0 || call.k.numel() == 0) {
    return reference_tangent(call, tangents);
  }
  const std::int64_t scores = call.q.is_cpu() ? kCpuBlockScores : kGpuBlockScores;
  const std::int64_t block_queries =
      std::max(kLeastBlockQueries, scores / (call.batch() * call.heads() * call.keys()));
  const at::Tensor out = empty_heads_like(call.q, call.v.size(3), call.q.scalar_type()).zero_();
  for (const auto& [queries, keys] : blocks_of(call, block_queries)) {
    rows_of(out, queries)
        .copy_(reference_tangent(call.block(queries, keys),
                                 call.with(tangents).block(queries, keys).trainables()));
  }
  return out;
}

}  // namespace headwise::ops
