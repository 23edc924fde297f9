#include "ops/attention/call.h"

namespace headwise::ops {
namespace {

at::Tensor part(const at::Tensor& tensor, std::int64_t dim, Range range) {
  return tensor.defined() ? tensor.narrow(dim, range.begin, range.size()) : tensor;
}

at::Tensor part_of_scores(at::Tensor tensor, Range queries, Range keys) {
  if (tensor.defined() && tensor.size(2) != 1) {
    tensor = part(tensor, 2, queries);
  }
  return tensor.defined() && tensor.size(3) != 1 ? part(tensor, 3, keys) : tensor;
}

}  // namespace

Call Call::with(const Trainables& inputs) const {
  Call call = *this;
  call.q = inputs[kQ];
  call.k = inputs[kK];
  call.v = inputs[kV];
  call.bias = inputs[kBias];
  call.sinks = inputs[kSinks];
  return call;
}

Call Call::block(Range queries, Range keys) const {
  Call call = with({part(q, 2, queries), part(k, 2, keys), part(v, 2, keys),
                    part_of_scores(bias, queries, keys), sinks});
  call.mask = part_of_scores(mask, queries, keys);
  call.key_mask = part(key_mask, 1, keys);
  call.query_segments = part(query_segments, 1, queries);
  call.key_segments = part(key_segments, 1, keys);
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
