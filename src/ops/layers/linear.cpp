#include "ops/layers/linear.h"

#include <ATen/ops/linear.h>

#include "ops/layers/cast_weights.h"
#include "ops/layers/fused.h"
#include "ops/layers/product.h"

namespace headwise::ops {

at::Tensor linear_in_kernel(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  const auto formula = [](const Tensors& t) { return Tensors{at::linear(t[0], t[1], t[2])}; };
  const auto backward = [](const Tensors& saved, const Tensors& grads,
                           const std::vector<bool>& needed) {
    return Tensors{needed[0] ? matrix_product(grads[0], saved[1]) : at::Tensor(),
                   needed[1] ? weight_gradient(grads[0], saved[0]) : at::Tensor(),
                   needed[2] ? bias_gradient(grads[0]) : at::Tensor()};
  };
  // As in LibTorch, each factor is kept only for the gradient of the other.
  const std::vector unread{!weight.requires_grad(), !x.requires_grad(), bias.defined()};
  return attach_layer({"LinearBackward", {x, weight, bias}, formula, backward, {}, unread},
                      {projected(x, weight, bias)})[0];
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
  return in_kernel ? linear_in_kernel(x, weight, bias)
                   : at::linear(x, CastWeights::of(weight), CastWeights::of(bias));
}

}  // namespace headwise::ops
