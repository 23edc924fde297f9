#include "ops/layers/activation.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include "kernel/cpu/activation/activation.h"
#include "ops/autocast.h"
#include "ops/layers/gpu_layers.h"

namespace headwise::ops {
namespace {

/// The activation of `x`, or with `grad` the gradient of `x`. Both are dense.
at::Tensor gelu_in_kernel(const at::Tensor& x, const at::Tensor& grad) {
  at::Tensor out = at::empty(x.sizes(), x.options());
  const kernel::Activation gelu{kernel::Curve::Gelu, floats_of(x), floats_of(grad), floats_of(out)};
  kernel::share_rows(x.numel(), 1, torch_workers(),
                     [&](kernel::Range elements) { kernel::activate(gelu, elements); });
  return out;
}

at::Tensor squared_relu_formula(const at::Tensor& x) {
  const AutocastScope keep_type(x.device().type(), std::nullopt);
  return x.relu().square();
}

at::Tensor swiglu_formula(const at::Tensor& x) {
  const auto halves = x.chunk(2, -1);
  return at::silu(halves[0]) * halves[1];
}

at::Tensor on_gpu_or_by(at::Tensor (*formula)(const at::Tensor&), GpuLayer layer,
                        const at::Tensor& x) {
  const std::optional<at::Tensor> on_gpu = activation_on_gpu(layer, x, formula);
  return on_gpu ? *on_gpu : formula(x);
}

}  // namespace

at::Tensor gelu(const at::Tensor& x) {
  if (!suits_kernel(x) || !x.is_contiguous()) {
    return at::gelu(x);
  }
  const auto formula = [](const Tensors& t) { return Tensors{at::gelu(t[0])}; };
  const auto backward = [](const Tensors& saved, const Tensors& grads,
                           const std::vector<bool>& /*needed*/) {
    return Tensors{gelu_in_kernel(dense(saved[0]), dense(grads[0]))};
  };
  return attach_layer({"GeluBackward", {x}, formula, backward}, {gelu_in_kernel(x, {})})[0];
}

at::Tensor squared_relu(const at::Tensor& x) {
  return on_gpu_or_by(squared_relu_formula, GpuLayer::SquaredRelu, x);
}

at::Tensor swiglu(const at::Tensor& x) { return on_gpu_or_by(swiglu_formula, GpuLayer::SwiGlu, x); }

}  // namespace headwise::ops
