#include "ops/attention/heads.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/cpu.h"

namespace headwise::ops {
namespace {

/// The size of the dense projection that q, k and v, [B,heads,L,width], are views of, if there is
/// one.
std::optional<std::array<std::int64_t, 3>> common_projection(const Qkv& qkv) {
  const at::Tensor& q = qkv[0];
  const std::int64_t length = q.size(2);
  std::int64_t width = 0;
  for (const at::Tensor& x : qkv) {
    width += x.size(1) * x.size(3);
  }
  std::int64_t offset = q.storage_offset();
  for (const at::Tensor& x : qkv) {
    if (!x.is_alias_of(q) || x.storage_offset() != offset || x.size(2) != length) {
      return std::nullopt;
    }
    const std::array<std::int64_t, 4> strides{length * width, x.size(3), width, 1};
    for (std::int64_t dim = 0; dim < 4; ++dim) {
      if (x.size(dim) != 1 && x.stride(dim) != strides[dim]) {
        return std::nullopt;
      }
    }
    offset += x.size(1) * x.size(3);
  }
  return {{q.size(0), length, width}};
}

/// An autograd node for the split, since LibTorch's own would copy the three gradients into one.
struct SplitProjection : torch::autograd::Function<SplitProjection> {
  static std::vector<at::Tensor> forward(torch::autograd::AutogradContext* /*context*/,
                                         const at::Tensor& projection, at::IntArrayRef widths) {
    return projection.split_with_sizes(widths, -1);
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* /*context*/,
                                          const std::vector<at::Tensor>& grads) {
    const auto sizes =
        common_projection({grads[0].unsqueeze(1), grads[1].unsqueeze(1), grads[2].unsqueeze(1)});
    if (sizes && !at::GradMode::is_enabled()) {
      const auto [batch, length, width] = *sizes;
      return {grads[0].as_strided(*sizes, {length * width, width, 1}), {}};
    }
    return {at::cat(grads, -1), {}};
  }
};

}  // namespace

Qkv split_projection(const at::Tensor& projection, const std::array<std::int64_t, 3>& widths) {
  const bool backward_only =
      projection.requires_grad() && !projection._fw_grad(/*level=*/0).defined();
  const auto views = backward_only ? SplitProjection::apply(projection, at::IntArrayRef(widths))
                                   : projection.split_with_sizes(widths, -1);
  return {views[0], views[1], views[2]};
}

at::Tensor empty_float_like(const at::Tensor& x, std::int64_t width) {
  const std::array<std::int64_t, 4> sizes{x.size(0), x.size(1), x.size(2), width};
  const at::TensorOptions options = x.options().dtype(at::kFloat);
  return on_huge_pages(x.stride(1) < x.stride(2) ? at::empty_permuted(sizes, {0, 2, 1, 3}, options)
                                                 : at::empty(sizes, options));
}

Qkv empty_gradients(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
  if (const auto sizes = common_projection({q, k, v})) {
    const auto width = [](const at::Tensor& x) { return x.size(1) * x.size(3); };
    const auto [dq, dk, dv] =
        split_projection(on_huge_pages(at::empty(*sizes, q.options().dtype(at::kFloat))),
                         {width(q), width(k), width(v)});
    return {split_heads(dq, q.size(1)), split_heads(dk, k.size(1)), split_heads(dv, v.size(1))};
  }
  return {empty_float_like(q, q.size(3)), empty_float_like(k, k.size(3)),
          empty_float_like(v, v.size(3))};
}

}  // namespace headwise::ops
