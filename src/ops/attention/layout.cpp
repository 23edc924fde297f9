#include "ops/attention/layout.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/custom_function.h>

#include <memory>

namespace headwise::ops {
namespace {

/// A large tensor comes fresh from the system each time, and its first write would fault once
/// for every 4 KiB. Asking for huge pages, where they are not the default, spares most of that.
at::Tensor on_huge_pages(at::Tensor fresh) {
  constexpr std::size_t kHugePage = 2 << 20;
  void* start = fresh.data_ptr();
  std::size_t bytes = fresh.nbytes();
  if (bytes >= 4 * kHugePage && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // only advice, so it may fail
  }
  return fresh;
}

Qkv views_of(const at::Tensor& projection, const HeadSizes& n) {
  const auto parts = projection.split_with_sizes(
      {n.heads * n.key_width, n.kv_heads * n.key_width, n.kv_heads * n.value_width}, -1);
  return {split_heads(parts[0], n.heads), split_heads(parts[1], n.kv_heads),
          split_heads(parts[2], n.kv_heads)};
}

/// The size of the dense projection that q, k and v are `views_of`, if there is one.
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

struct SplitProjection : torch::autograd::Function<SplitProjection> {
  static std::vector<at::Tensor> forward(torch::autograd::AutogradContext* /*context*/,
                                         const at::Tensor& projection, const HeadSizes& sizes) {
    const Qkv views = views_of(projection, sizes);
    return {views.begin(), views.end()};
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* /*context*/,
                                          const std::vector<at::Tensor>& grads) {
    const auto sizes = common_projection({grads[0], grads[1], grads[2]});
    if (sizes && !at::GradMode::is_enabled()) {
      const auto [batch, length, width] = *sizes;
      return {grads[0].as_strided(*sizes, {length * width, width, 1}), {}};
    }
    return {at::cat({merge_heads(grads[0]), merge_heads(grads[1]), merge_heads(grads[2])}, -1), {}};
  }
};

}  // namespace

Qkv split_projection(const at::Tensor& projection, const HeadSizes& sizes) {
  if (!projection.requires_grad() || projection._fw_grad(/*level=*/0).defined()) {
    return views_of(projection, sizes);
  }
  const std::vector<at::Tensor> views = SplitProjection::apply(projection, sizes);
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
    return views_of(on_huge_pages(at::empty(*sizes, q.options().dtype(at::kFloat))),
                    {q.size(1), k.size(1), k.size(3), v.size(3)});
  }
  return {empty_float_like(q, q.size(3)), empty_float_like(k, k.size(3)),
          empty_float_like(v, v.size(3))};
}

}  // namespace headwise::ops
