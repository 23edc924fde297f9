#include "ops/layers/mlp.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "kernel/cpu/dropout/dropout.h"
#include "ops/layers/activation.h"
#include "ops/layers/dropout.h"
#include "ops/layers/fused.h"
#include "ops/layers/linear.h"
#include "ops/layers/product.h"

namespace headwise::ops {
namespace {

/// `sums` is the projection's own result, so it may be overwritten.
at::Tensor along(Curve curve, const at::Tensor& sums) {
  if (curve == Curve::Gelu) {
    return ops::gelu(sums);
  }
  return curve == Curve::Relu ? sums.relu_() : squared_relu(sums);
}

template <class Drop>
at::Tensor mlp_formula(const at::Tensor& x, const MlpWeights& weights, Curve curve,
                       const Drop& drop, const at::Tensor& residual) {
  // As a matrix, since a product of more dimensions is a view, which is costly to overwrite.
  const at::Tensor tokens = x.flatten(0, -2);  // [B*L,E]
  const at::Tensor hidden = along(curve, ops::linear(tokens, weights.in, weights.in_bias));
  const at::Tensor out = ops::linear(drop(hidden), weights.out, weights.out_bias).view_as(x);
  return residual.defined() ? residual + out : out;
}

void drop_in_place(const at::Tensor& x, const kernel::Dropout& pattern) {
  if (pattern) {
    kernel::drop_elements(floats_of(x), floats_of(x), x.numel(), pattern, torch_workers());
  }
}

/// The inputs, in the order of their gradients, and then what the forward pass kept.
enum MlpTensor : std::uint8_t { kX, kIn, kInBias, kOut, kOutBias, kResidual, kSums, kHidden };

Tensors mlp_backward(Curve curve, const kernel::Dropout& pattern, const Tensors& saved,
                     const at::Tensor& grad, const std::vector<bool>& needed) {
  Tensors gradients(needed.size());
  gradients[kResidual] = grad;
  gradients[kOut] = needed[kOut] ? weight_gradient(grad, saved[kHidden]) : at::Tensor();
  gradients[kOutBias] = needed[kOutBias] ? bias_gradient(grad) : at::Tensor();
  const at::Tensor sums = dense(saved[kSums]);
  const at::Tensor of_sums = matrix_product(
      grad, saved[kOut], [curve, x = floats_of(sums)](float* of_hidden, kernel::Range elements) {
        kernel::activate({curve, x, of_hidden, of_hidden}, elements);
      });
  drop_in_place(of_sums, pattern);
  gradients[kX] = needed[kX] ? matrix_product(of_sums, saved[kIn]) : at::Tensor();
  gradients[kIn] = needed[kIn] ? weight_gradient(of_sums, saved[kX]) : at::Tensor();
  gradients[kInBias] = needed[kInBias] ? bias_gradient(of_sums) : at::Tensor();
  return gradients;
}

}  // namespace

at::Tensor mlp_in_kernel(const at::Tensor& x, const MlpWeights& weights, Curve curve,
                         double dropout, const at::Tensor& residual) {
  const Tensors inputs{x, weights.in, weights.in_bias, weights.out, weights.out_bias, residual};
  const kernel::Dropout pattern = draw_pattern(dropout);
  // ReLU's slope can be read from its output, so only the others keep their input.
  at::Tensor hidden;
  if (curve != Curve::Relu && records_gradients(inputs)) {
    hidden = on_huge_pages(at::empty({x.numel() / x.size(-1), weights.in.size(0)}, x.options()));
  }
  const auto activate = [curve, apart = floats_of(hidden)](float* sums, kernel::Range elements) {
    kernel::activate({curve, sums, nullptr, apart != nullptr ? apart : sums}, elements);
  };
  const at::Tensor sums = projected(x, weights.in, weights.in_bias, {}, activate);
  hidden = hidden.defined() ? hidden.view_as(sums) : sums;
  drop_in_place(hidden, pattern);
  const auto formula = [=](const Tensors& t) {
    const auto drop = [&](const at::Tensor& all) { return with_pattern(all, pattern); };
    return Tensors{
        mlp_formula(t[kX], {t[kIn], t[kInBias], t[kOut], t[kOutBias]}, curve, drop, t[kResidual])};
  };
  const auto backward = [=](const Tensors& saved, const Tensors& grads,
                            const std::vector<bool>& needed) {
    return mlp_backward(curve, pattern, saved, dense(grads[0]), needed);
  };
  return attach_layer({"MlpBackward", inputs, formula, backward, {sums, hidden}},
                      {projected(hidden, weights.out, weights.out_bias, residual)})[0];
}

at::Tensor mlp(const at::Tensor& x, const MlpWeights& weights, Curve curve, double dropout,
               const at::Tensor& residual) {
  if (suit_kernels({x, residual})) {
    const std::int64_t rows = x.numel() / x.size(-1);
    if (linear_suits_kernel(rows, x.size(-1), weights.in, weights.in_bias) &&
        linear_suits_kernel(rows, weights.in.size(0), weights.out, weights.out_bias) &&
        weights.out.size(0) == x.size(-1)) {
      return mlp_in_kernel(x, weights, curve, dropout, residual);
    }
  }
  const auto drop = [&](const at::Tensor& hidden) { return ops::dropout(hidden, dropout); };
  return mlp_formula(x, weights, curve, drop, residual);
}

}  // namespace headwise::ops
