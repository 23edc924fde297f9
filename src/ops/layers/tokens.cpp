#include "ops/layers/tokens.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <span>

#include "kernel/cpu/loss/cross_entropy.h"
#include "ops/layers/fused.h"

namespace headwise::ops {
namespace {

bool are_plain_indices(const at::Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kLong && x.has_storage() && x.numel() > 0;
}

/// `x` is dense.
std::span<const std::int64_t> indices_in(const at::Tensor& x) {
  return {x.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(x.numel())};
}

at::Tensor embedding_formula(const at::Tensor& table, const at::Tensor& tokens,
                             const at::Tensor& positions) {
  const at::Tensor rows = at::embedding(table, tokens);
  return positions.defined() ? rows + positions : rows;
}

/// Shaped `like`, with each row i of `grad` added to its row `place(i)`.
template <class Place>
at::Tensor summed_into(const at::Tensor& like, const at::Tensor& grad, const Place& place) {
  const std::int64_t width = like.size(1);
  at::Tensor sums = on_huge_pages(at::empty(like.sizes(), like.options()));
  float* all = floats_of(sums);
  kernel::share_rows(like.size(0), width, torch_workers(), [&](kernel::Range rows) {
    std::fill(all + rows.begin * width, all + rows.end * width, 0.0F);
  });
  const float* from = floats_of(grad);
  for (std::int64_t i = 0, rows = grad.numel() / width; i < rows; ++i, from += width) {
    float* to = all + place(i) * width;
#pragma omp simd
    for (std::int64_t c = 0; c < width; ++c) {
      to[c] += from[c];
    }
  }
  return sums;
}

Tensors embedding_backward(const Tensors& saved, const Tensors& grads,
                           const std::vector<bool>& needed) {
  const at::Tensor tokens = dense(saved[1]);
  const at::Tensor grad = dense(grads[0]);
  const auto token = [all = indices_in(tokens)](std::int64_t i) { return all[i]; };
  const auto position = [length = tokens.size(-1)](std::int64_t i) { return i % length; };
  return {needed[0] ? summed_into(saved[0], grad, token) : at::Tensor(), at::Tensor(),
          needed[2] ? summed_into(saved[2], grad, position) : at::Tensor()};
}

/// Both are dense.
kernel::CrossEntropy cross_entropy_of(const at::Tensor& logits, const at::Tensor& targets) {
  return {targets.numel(), logits.size(-1), floats_of(logits), indices_in(targets).data()};
}

Tensors cross_entropy_backward(const Tensors& saved, const Tensors& grads,
                               const std::vector<bool>& /*needed*/) {
  const at::Tensor gradient = on_huge_pages(at::empty(saved[0].sizes(), at::kFloat));
  kernel::loss_gradient(cross_entropy_of(dense(saved[0]), dense(saved[1])), *floats_of(grads[0]),
                        floats_of(gradient), torch_workers());
  return {gradient, at::Tensor()};
}

}  // namespace

at::Tensor embedding(const at::Tensor& table, const at::Tensor& tokens,
                     const at::Tensor& positions) {
  if (!suit_kernels({table, positions}) || !are_plain_indices(tokens)) {
    return embedding_formula(table, tokens, positions);
  }
  const at::Tensor rows = [&] {
    const at::NoGradGuard no_gradients;
    const OneThread if_small(tokens.numel() * table.size(-1));
    return embedding_formula(table, tokens, positions);
  }();
  const auto formula = [](const Tensors& t) {
    return Tensors{embedding_formula(t[0], t[1], t[2])};
  };
  return attach_layer(
      {"EmbeddingBackward", {table, tokens, positions}, formula, embedding_backward}, {rows})[0];
}

at::Tensor summed_cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                std::int64_t ignored) {
  const auto formula = [ignored](const Tensors& t) {
    return Tensors{at::cross_entropy_loss(t[0].flatten(0, -2), t[1].flatten(), {},
                                          at::Reduction::Sum, ignored)};
  };
  const auto is_valid = [&, classes = logits.size(-1)](std::int64_t target) {
    return target == ignored || (target >= 0 && target < classes);
  };
  const at::Tensor dense_targets = dense(targets);
  if (!suit_kernels(logits) || !are_plain_indices(targets) ||
      targets.sizes() != logits.sizes().slice(0, logits.dim() - 1) ||
      !std::ranges::all_of(indices_in(dense_targets), is_valid)) {
    return formula({logits, dense_targets})[0];
  }
  const double loss =
      kernel::summed_loss(cross_entropy_of(dense(logits), dense_targets), torch_workers());
  return attach_layer(
      {"CrossEntropyBackward", {logits, dense_targets}, formula, cross_entropy_backward},
      {at::scalar_tensor(loss, at::kFloat)})[0];
}

}  // namespace headwise::ops
