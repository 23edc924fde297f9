// The arithmetic is `formula`, at the end of src/ops/attention/reference.cpp. `attention` runs
// that, or a kernel that gives the same result without building the L x S matrix.
#include "headwise/nn/dot_product.h"

#include "nn/inputs.h"

namespace headwise {
namespace {

AttentionOptions unscaled(AttentionOptions call) {
  const double scale = call.scale().value_or(1);
  TORCH_CHECK(scale == 1, "headwise::DotProductAttention: the scale is always 1, but ", scale,
              " was given; use ScaledDotProductAttention");
  call.scale(1);
  return call;
}

}  // namespace

at::Tensor DotProductAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key,
                                            const at::Tensor& value,
                                            const AttentionOptions& call) const {
  // softmax(Q K^T) V: [L,d_k] x [d_k,S] -> [L,S], then x [S,d_v] -> [L,d_v]
  return attention(query, key, value, nn::with_dropout(unscaled(call), is_training()));
}

at::Tensor DotProductAttentionImpl::weights(const at::Tensor& query, const at::Tensor& key,
                                            const AttentionOptions& call) const {
  return attention_weights(query, key, unscaled(call));
}

void DotProductAttentionImpl::pretty_print(std::ostream& stream) const {
  stream << "headwise::DotProductAttention()";
}

at::Tensor ScaledDotProductAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key,
                                                  const at::Tensor& value,
                                                  const AttentionOptions& call) const {
  // softmax(Q K^T / sqrt(d_k)) V: the same steps, at the default scale
  return attention(query, key, value, nn::with_dropout(call, is_training()));
}

at::Tensor ScaledDotProductAttentionImpl::weights(const at::Tensor& query, const at::Tensor& key,
                                                  const AttentionOptions& call) const {
  return attention_weights(query, key, call);
}

void ScaledDotProductAttentionImpl::pretty_print(std::ostream& stream) const {
  stream << "headwise::ScaledDotProductAttention()";
}

}  // namespace headwise
