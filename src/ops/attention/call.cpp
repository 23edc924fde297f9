#include "ops/attention/call.h"

namespace headwise::ops {
namespace {

at::Tensor part(const at::Tensor& tensor, std::int64_t dim, Range range) {
  return tensor.defined() ? tensor.narrow(dim, range.begin, range.size()) : tensor;
}

at::Tensor part_of_queries(const at::Tensor& tensor, Range queries) {
  return tensor.defined() && tensor.size(2) != 1 ? part(tensor, 2, queries) : tensor;
}

at::Tensor part_of_scores(at::Tensor tensor, Range queries, Range keys) {
  tensor = part_of_queries(tensor, queries);
  return tensor.defined() && tensor.size(3) != 1 ? part(tensor, 3, keys) : tensor;
}

}  // namespace

Call Call::with(const Trainables& inputs) const {
  Call call = *this;
  for (std::size_t i = 0; i < kTrainables; ++i) {
    call.*kCallTensors[i] = inputs[i];
  }
  return call;
}

Call Call::without_values() const {
  Call call = *this;
  call.v = at::Tensor();
  return call;
}

Call Call::block(Range queries, Range keys) const {
  Call call = with({part(q, 2, queries), part(k, 2, keys), part(v, 2, keys),
                    part_of_scores(bias, queries, keys), sinks, relative_bias});
  call.mask = part_of_scores(mask, queries, keys);
  call.key_mask = part(key_mask, 1, keys);
  call.query_segments = part(segments_of_queries(), 1, queries);
  call.key_segments = part(key_segments, 1, keys);
  call.key_ranges = part_of_queries(key_ranges, queries);
  call.query_offset += queries.begin - keys.begin;
  call.first_query += queries.begin;
  call.first_key += keys.begin;
  return call;
}

at::Tensor shaped_like(const at::Tensor& q, const at::Tensor& result) {
  if (q.dim() == 4) {
    return result;
  }
  return q.dim() == 3 ? result.squeeze(1) : result.squeeze(0).squeeze(0);
}

}  // namespace headwise::ops
