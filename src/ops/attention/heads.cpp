#include "ops/attention/heads.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>
#include <torch/csrc/autograd/custom_function.h>

#include <bit>

#include "ops/cpu.h"
#include "ops/node.h"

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
  const bool backward_only = projection.requires_grad() && !has_tangent(projection);
  const auto views = backward_only ? SplitProjection::apply(projection, at::IntArrayRef(widths))
                                   : projection.split_with_sizes(widths, -1);
  return {views[0], views[1], views[2]};
}

at::Tensor empty_heads_like(const at::Tensor& x, const c10::SymInt& width, at::ScalarType type) {
  const std::array sizes{x.sym_size(0), x.sym_size(1), x.sym_size(2), width};
  const at::TensorOptions options = x.options().dtype(type);
  return on_huge_pages(x.sym_stride(1) < x.sym_stride(2)
                           ? at::empty_permuted_symint(sizes, {0, 2, 1, 3}, options)
                           : at::empty_symint(sizes, options));
}

at::Tensor empty_normalizers(const at::Tensor& q) {
  return at::empty_symint({q.sym_size(0), q.sym_size(1), q.sym_size(2), 2},
                          q.options().dtype(at::kFloat));
}

Qkv empty_gradients(const Qkv& inputs, at::ScalarType type, bool apart) {
  const auto& [q, k, v] = inputs;
  if (const auto sizes = common_projection(inputs); sizes && !apart) {
    const auto width = [](const at::Tensor& x) { return x.size(1) * x.size(3); };
    const auto [dq, dk, dv] = split_projection(
        on_huge_pages(at::empty(*sizes, q.options().dtype(type))), {width(q), width(k), width(v)});
    return {split_heads(dq, q.size(1)), split_heads(dk, k.size(1)), split_heads(dv, v.size(1))};
  }
  return {empty_heads_like(q, q.size(3), type), empty_heads_like(k, k.size(3), type),
          empty_heads_like(v, v.size(3), type)};
}

bool has_kernel_rows(const at::Tensor& x) {
  const std::int64_t bytes = x.element_size();
  const std::int64_t alignment = x.is_cuda() ? 16 : bytes;
  bool fits = x.stride(3) == 1 && std::bit_cast<std::intptr_t>(x.const_data_ptr()) % alignment == 0;
  for (std::int64_t dim = 0; dim < 3; ++dim) {
    fits = fits && x.stride(dim) != 0 && x.stride(dim) * bytes % alignment == 0;
  }
  return fits;
}

at::Tensor with_kernel_rows(const at::Tensor& x) {
  return has_kernel_rows(x) ? x : x.clone(at::MemoryFormat::Contiguous);
}

at::Tensor padded_to(std::int64_t width, const at::Tensor& x) {
  return with_kernel_rows(x.size(3) == width ? x : at::constant_pad_nd(x, {0, width - x.size(3)}));
}

}  // namespace headwise::ops
