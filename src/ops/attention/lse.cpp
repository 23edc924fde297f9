#include "ops/attention/lse.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include "ops/attention/options_as_tensors.h"
#include "ops/autocast.h"

namespace headwise {
namespace {

void check_parts(const std::vector<AttentionWithLse>& parts) {
  TORCH_CHECK(!parts.empty(), "headwise::merge_attention: there must be at least one part");
  for (const auto& [output, lse] : parts) {
    TORCH_CHECK(output.defined() && lse.defined() && output.dim() > 0,
                "headwise::merge_attention: each part must have an output and a log-sum-exp");
    const c10::SymIntArrayRef sizes = parts[0].output.sym_sizes();
    TORCH_CHECK(output.sym_sizes() == sizes && lse.sym_sizes() == sizes.slice(0, sizes.size() - 1),
                "headwise::merge_attention: each output must be ", sizes,
                ", and each log-sum-exp that without its last size, but got ", output.sym_sizes(),
                " and ", lse.sym_sizes());
  }
}

}  // namespace

AttentionWithLse ops::taken_apart(const at::Tensor& q, const at::Tensor& result) {
  const auto parts = result.split_with_sizes_symint({result.sym_size(-1) - 1, 1}, -1);
  return {parts[0].to(autocast_type(q), /*non_blocking=*/false, /*copy=*/true),
          parts[1].squeeze(-1).clone(at::MemoryFormat::Contiguous)};
}

AttentionWithLse attention_with_lse(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                    const AttentionOptions& options) {
  return ops::taken_apart(q, ops::attend(q, k, v, options, /*with_lse=*/true));
}

AttentionWithLse merge_attention(const std::vector<AttentionWithLse>& parts) {
  check_parts(parts);
  std::vector<at::Tensor> each(parts.size());
  std::ranges::transform(parts, each.begin(), [](const AttentionWithLse& part) {
    return part.lse.to(at::promote_types(part.lse.scalar_type(), at::kFloat));
  });
  // Where no part has a key, the formula would give NaN, and so would its gradient.
  const at::Tensor lses = at::stack(each);
  const at::Tensor blind = lses.isneginf().all(0);
  const at::Tensor largest = lses.detach().amax(0).masked_fill(blind, 0);
  const at::Tensor powers = (lses - largest).exp();
  const at::Tensor sum = powers.sum(0).masked_fill(blind, 1);
  const std::vector<at::Tensor> shares = (powers / sum).unsqueeze(-1).unbind();

  at::Tensor output = parts[0].output * shares[0];
  for (std::size_t i = 1; i < parts.size(); ++i) {
    output = output.addcmul(parts[i].output, shares[i]);
  }
  return {output.to(parts[0].output.scalar_type()),
          (largest + sum.log()).masked_fill(blind, ops::kMinusInfinity)};
}

}  // namespace headwise
