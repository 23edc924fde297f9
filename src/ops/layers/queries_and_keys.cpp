#include "ops/layers/queries_and_keys.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/rms_norm.h>

#include "ops/autocast.h"
#include "ops/layers/rotary.h"

namespace headwise::ops {

at::Tensor rms_normed(const at::Tensor& x) {
  const AutocastScope keep_type(x.device().type(), std::nullopt);
  return at::rms_norm_symint(x, {x.sym_size(-1)}, std::nullopt, kQkNormEpsilon);
}

at::Tensor normed_and_rotated(const at::Tensor& projection, const QueriesAndKeys& steps) {
  const std::int64_t columns = steps.heads * steps.width;
  const auto parts = projection.split_with_sizes({columns, projection.size(-1) - columns}, -1);
  at::Tensor heads = parts[0].unflatten(-1, {steps.heads, steps.width}).transpose(1, 2);
  heads = steps.are_normed ? rms_normed(heads) : heads;
  heads = steps.rotations.defined() ? rotated(heads, steps.rotations) : heads;
  return at::cat({heads.transpose(1, 2).flatten(2), parts[1]}, -1);
}

}  // namespace headwise::ops
