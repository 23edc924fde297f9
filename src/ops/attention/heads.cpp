#include "ops/attention/heads.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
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

/// `projection` is dense. The views are not autograd's.
Qkv views_of(const at::Tensor& projection, const QkvHeads& heads) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::int64_t length = projection.size(1);
  const std::int64_t row = projection.size(2);
  std::int64_t offset = projection.storage_offset();
  Qkv views;
  for (std::size_t i = 0; i < views.size(); ++i) {
    const auto [count, width] = heads[i];
    views[i] = projection.as_strided({projection.size(0), count, length, width},
                                     {length * row, width, row, 1}, offset);
    offset += count * width;
  }
  return views;
}

/// The gradient of the projection, from those of its views.
at::Tensor side_by_side(Tensors grads, const QkvHeads& heads) {
  const at::Tensor any = *std::ranges::find_if(grads, &at::Tensor::defined);
  for (std::size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].defined()) {
      grads[i] =
          at::zeros({any.size(0), heads[i].count, any.size(2), heads[i].width}, any.options());
    }
  }
  if (!at::GradMode::is_enabled() && std::ranges::all_of(grads, &at::Tensor::has_storage) &&
      std::ranges::none_of(grads, has_tangent)) {
    if (const auto sizes = common_projection({grads[0], grads[1], grads[2]})) {
      const auto [batch, length, width] = *sizes;
      return grads[0].as_strided(*sizes, {length * width, width, 1});
    }
  }
  std::ranges::transform(grads, grads.begin(), concatenate_heads);
  const OneThread if_small(any.numel());
  return at::cat(grads, -1);
}

}  // namespace

Qkv split_projection(const at::Tensor& projection, const QkvHeads& heads) {
  if (!projection.has_storage() || !projection.is_contiguous() || has_tangent(projection)) {
    const auto& [q, k, v] = heads;
    const Tensors parts =
        projection.split_with_sizes({q.count * q.width, k.count * k.width, v.count * v.width}, -1);
    return {split_heads(parts[0], q.count), split_heads(parts[1], k.count),
            split_heads(parts[2], v.count)};
  }
  Qkv views = views_of(projection, heads);
  if (!records_gradients(projection)) {
    return views;
  }
  // One node for it all, where LibTorch's would be seven and copy the three gradients into one.
  const auto rule = [heads](const Tensors& /*saved*/, const Tensors& grads,
                            const std::vector<bool>& /*needed*/) {
    return Tensors{side_by_side(grads, heads)};
  };
  const Tensors recorded =
      attach_node("SplitProjectionBackward", {projection}, {views.begin(), views.end()}, {}, rule);
  return {recorded[0], recorded[1], recorded[2]};
}

at::Tensor empty_heads_like(const at::Tensor& x, const c10::SymInt& width, at::ScalarType type) {
  const std::array sizes{x.sym_size(0), x.sym_size(1), x.sym_size(2), width};
  const at::TensorOptions options = x.options().dtype(type);
  if (!has_heads_side_by_side(x)) {
    return on_huge_pages(at::empty_symint(sizes, options));
  }
  const c10::SymInt row = sizes[1] * width;
  return on_huge_pages(at::empty_strided_symint(sizes, {sizes[2] * row, width, row, 1}, options));
}

at::Tensor empty_normalizers(const at::Tensor& q) {
  return at::empty_symint({q.sym_size(0), q.sym_size(1), q.sym_size(2), 2},
                          q.options().dtype(at::kFloat));
}

Qkv empty_gradients(const Qkv& inputs, at::ScalarType type, bool apart) {
  const auto& [q, k, v] = inputs;
  if (const auto sizes = common_projection(inputs); sizes && !apart) {
    const auto heads = [](const at::Tensor& x) { return Heads{x.size(1), x.size(3)}; };
    return views_of(on_huge_pages(at::empty(*sizes, q.options().dtype(type))),
                    {heads(q), heads(k), heads(v)});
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
