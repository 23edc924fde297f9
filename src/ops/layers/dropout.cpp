#include "ops/layers/dropout.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "kernel/cpu/dropout/dropout.h"
#include "ops/cpu.h"
#include "ops/node.h"

namespace headwise::ops {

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
    return x * with_pattern(at::ones(x.sizes(), at::kFloat), pattern);
  }
  at::Tensor out = on_huge_pages(at::empty(x.sizes(), x.options()));
  kernel::drop_elements(x.detach().contiguous().const_data_ptr<float>(), out.data_ptr<float>(),
                        x.numel(), pattern, torch_workers());
  if (!records_gradients(x)) {
    return out;
  }
  const auto rule = [pattern](const Tensors& /*saved*/, const Tensors& grads,
                              const std::vector<bool>& /*needed*/) {
    return Tensors{with_pattern(grads[0], pattern)};
  };
  return attach_node("DropoutBackward", {x}, {out}, {}, rule)[0];
}

at::Tensor dropout(const at::Tensor& x, double rate) {
  if (rate == 0 || !x.is_cpu() || x.scalar_type() != at::kFloat || x.numel() == 0) {
    return at::dropout(x, rate, /*train=*/true);
  }
  return with_pattern(x, draw_pattern(rate));
}

}  // namespace headwise::ops
