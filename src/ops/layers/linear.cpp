#include "ops/layers/linear.h"

#include <ATen/ops/linear.h>

#include "ops/layers/fused.h"
#include "ops/layers/product.h"

namespace headwise::ops {
namespace {

Tensors linear_backward(const Tensors& saved, const Tensors& grads,
                        const std::vector<bool>& needed) {
  const at::Tensor& x = saved[0];
  const at::Tensor& weight = saved[1];
  const at::Tensor& grad = grads[0];
  const bool in_kernel = suits_backward_kernel(grad);
  Tensors gradients(3);
  if (needed[0]) {
    gradients[0] = in_kernel ? matrix_product(grad, weight) : grad.matmul(weight);
  }
  if (needed[1]) {
    gradients[1] = in_kernel ? weight_gradient(grad, x) : as_rows(grad).t().mm(as_rows(x));
  }
  if (needed[2]) {
    gradients[2] = in_kernel ? bias_gradient(grad) : as_rows(grad).sum(0);
  }
  return gradients;
}

}  // namespace

at::Tensor linear_in_kernel(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  at::Tensor out = projected(x, weight, bias);
  if (!records_gradients({x, weight, bias})) {
    return out;
  }
  // As in LibTorch, each factor is kept only for the gradient of the other.
  const Tensors saved{weight.requires_grad() ? x : at::Tensor(),
                      x.requires_grad() ? weight : at::Tensor()};
  return attach_node("LinearBackward", {x, weight, bias}, {out}, saved, linear_backward)[0];
}

bool linear_suits_kernel(std::int64_t rows, std::int64_t width, const at::Tensor& weight,
                         const at::Tensor& bias) {
  return suit_kernels({weight, bias}) && weight.dim() == 2 && weight.size(1) == width &&
         (!bias.defined() || bias.sizes() == weight.sizes().slice(0, 1)) &&
         kernel_beats_blas(rows, weight);
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  const bool in_kernel = suits_kernel(x) && x.dim() >= 2 &&
                         linear_suits_kernel(x.numel() / x.size(-1), x.size(-1), weight, bias);
  return in_kernel ? linear_in_kernel(x, weight, bias) : at::linear(x, weight, bias);
}

}  // namespace headwise::ops
