#include "ops/layers/dropout.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "kernel/cpu/dropout/dropout.h"
#include "ops/layers/fused.h"

namespace headwise::ops {
namespace {

at::Tensor by_formula(const at::Tensor& x, const kernel::Dropout& pattern) {
  return x * with_pattern(at::ones(x.sizes(), at::kFloat), pattern);
}

}  // namespace

kernel::Dropout draw_pattern(double rate) {
  const auto seed = rate == 0 ? 0 : at::empty({}, at::kLong).random_().item<std::int64_t>();
  return {rate, static_cast<std::uint64_t>(seed)};
}

/// Dropout multiplies by a constant, so its backward pass is the same operation.
at::Tensor with_pattern(const at::Tensor& x, const kernel::Dropout& pattern) {
  if (!pattern) {
    return x;
  }
  if (!suits_kernel(x)) {
    return by_formula(x, pattern);
  }
  at::Tensor out = on_huge_pages(at::empty(x.sizes(), x.options()));
  kernel::drop_elements(x.detach().contiguous().const_data_ptr<float>(), out.data_ptr<float>(),
                        x.numel(), pattern, torch_workers());
  const auto formula = [=](const Tensors& t) { return Tensors{by_formula(t[0], pattern)}; };
  const auto backward = [=](const Tensors& /*saved*/, const Tensors& grads,
                            const std::vector<bool>& /*needed*/) {
    return Tensors{with_pattern(grads[0], pattern)};
  };
  return attach_layer({"DropoutBackward", {x}, formula, backward, {}, {true}}, {out})[0];
}

at::Tensor dropout(const at::Tensor& x, double rate) {
  if (rate == 0 || !x.is_cpu() || x.scalar_type() != at::kFloat || x.numel() == 0) {
    return at::dropout(x, rate, /*train=*/true);
  }
  return with_pattern(x, draw_pattern(rate));
}

}  // namespace headwise::ops
