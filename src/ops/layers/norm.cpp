#include "ops/layers/norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>

#include "kernel/cpu/norm/norm.h"
#include "ops/dropout_pattern.h"
#include "ops/layers/gpu_layers.h"

namespace headwise::ops {
namespace {

at::Tensor empty_floats(at::IntArrayRef sizes) {
  return on_huge_pages(at::empty(sizes, at::kFloat));
}

kernel::RowNorm row_norm(bool centers, double epsilon, const at::Tensor& weight,
                         const at::Tensor& moments) {
  return {moments.size(0),   weight.size(0),
          centers,           static_cast<float>(epsilon),
          floats_of(weight), static_cast<kernel::Moments*>(moments.data_ptr())};
}

NormedSum norm_in_kernel(const at::Tensor& x, const at::Tensor& addend, const NormWeights& norm) {
  const at::Tensor dense_x = dense(x);
  const at::Tensor sum = addend.defined() ? empty_floats(x.sizes()) : dense_x;
  const at::Tensor normed = empty_floats(x.sizes());
  const at::Tensor moments = empty_floats({x.numel() / x.size(-1), 2});
  kernel::normalize(
      row_norm(norm.centers, norm.epsilon, dense(norm.weight), moments),
      kernel::NormForward{floats_of(dense_x), floats_of(dense(addend)), floats_of(dense(norm.bias)),
                          floats_of(sum), floats_of(normed)},
      torch_workers());

  const auto backward = [centers = norm.centers](const Tensors& saved, const Tensors& grads,
                                                 const std::vector<bool>& /*needed*/) {
    if (!grads[1].defined()) {
      return Tensors{grads[0], grads[0], {}, {}};
    }
    const at::Tensor weight = dense(saved[2]);
    const at::Tensor of_sum = empty_floats(grads[1].sizes());
    Tensors gradients{of_sum, of_sum, empty_floats(weight.sizes()), empty_floats(weight.sizes())};
    kernel::normalize(row_norm(centers, 0, weight, dense(saved[5])),
                      kernel::NormBackward{floats_of(dense(saved[4])), floats_of(dense(grads[1])),
                                           floats_of(dense(grads[0])), floats_of(of_sum),
                                           floats_of(gradients[2]), floats_of(gradients[3])},
                      torch_workers());
    return gradients;
  };
  const auto formula = [centers = norm.centers, epsilon = norm.epsilon](const Tensors& t) {
    const NormedSum results = norm_formula({t[0], t[1]}, {t[2], t[3], centers, epsilon});
    return Tensors{results.sum, results.normed};
  };
  const Tensors results = attach_layer(
      {"NormBackward", {x, addend, norm.weight, norm.bias}, formula, backward, {sum, moments}},
      {sum.detach(), normed});
  return {results[0], results[1]};
}

}  // namespace

Residual Residual::dropped() const {
  at::Tensor y = term.defined() ? term : x;
  if (dropout > 0 && seed.defined()) {
    const at::Tensor is_dropped =
        dropped_elements(seed, dropout, at::arange(y.numel() / y.size(-1), seed.options()),
                         at::arange(y.size(-1), seed.options()));
    y = y * (~is_dropped.view_as(y)).to(x.scalar_type()).div(1 - dropout);
  } else if (dropout > 0) {
    y = at::dropout(y, dropout, /*train=*/true);
  }
  return term.defined() ? Residual{x, y} : Residual{y};
}

at::Tensor Residual::sum() const {
  const Residual parts = dropped();
  return term.defined() ? parts.x + parts.term : parts.x;
}

NormedSum norm_formula(const Residual& stream, const NormWeights& norm) {
  const at::Tensor sum = stream.sum();
  const at::IntArrayRef width = norm.weight.sizes();
  return {sum, norm.centers ? at::layer_norm(sum, width, norm.weight, norm.bias, norm.epsilon)
                            : at::rms_norm(sum, width, norm.weight, norm.epsilon)};
}

NormedSum normed_sum(const Residual& stream, const NormWeights& norm, bool for_products) {
  const at::Tensor& x = stream.x;
  const auto is_row = [&](const at::Tensor& y) { return y.sizes() == at::IntArrayRef(x.size(-1)); };
  if (suit_kernels({x, stream.term, norm.weight, norm.bias}) && is_row(norm.weight) &&
      (!norm.bias.defined() || is_row(norm.bias))) {
    const Residual parts = stream.dropped();
    return norm_in_kernel(parts.x, parts.term, norm);
  }
  const std::optional<NormedSum> on_gpu = normed_sum_on_gpu(stream, norm, for_products);
  return on_gpu ? *on_gpu : norm_formula(stream, norm);
}

}  // namespace headwise::ops
