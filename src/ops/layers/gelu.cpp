#include "ops/layers/gelu.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <torch/csrc/autograd/custom_function.h>

#include "kernel/cpu/activation/activation.h"
#include "ops/cpu.h"

namespace headwise::ops {
namespace {

bool suits_gelu_kernel(const at::Tensor& x) { return suits_kernel(x) && x.is_contiguous(); }

at::Tensor compute_gelu(const at::Tensor& x, const float* grad_out) {
  at::Tensor out = at::empty(x.sizes(), x.options());
  const kernel::Activation gelu{kernel::Curve::Gelu, x.const_data_ptr<float>(), grad_out,
                                out.data_ptr<float>()};
  kernel::share_rows(x.numel(), 1, torch_workers(),
                     [&](kernel::Range elements) { kernel::activate(gelu, elements); });
  return out;
}

struct Gelu : torch::autograd::Function<Gelu> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x) {
    context->save_for_backward({x});
    return compute_gelu(x, nullptr);
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& grads) {
    const at::Tensor x = context->get_saved_variables()[0];
    const bool in_kernel =
        suits_backward_kernel(grads[0]) && grads[0].is_contiguous() && suits_gelu_kernel(x);
    return {in_kernel ? compute_gelu(x, grads[0].const_data_ptr<float>())
                      : at::gelu_backward(grads[0], x)};
  }
};

}  // namespace

at::Tensor gelu(const at::Tensor& x) { return suits_gelu_kernel(x) ? Gelu::apply(x) : at::gelu(x); }

}  // namespace headwise::ops
