#include "ops/layers/product.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <string_view>

#include "kernel/cpu/product/product.h"
#include "ops/layers/fused.h"

namespace headwise::ops {
namespace {

/// A tensor [..., columns] as a matrix. In a small product, making views would take a real
/// share of the time, so this makes none for a dense tensor or a transpose.
struct Operand {
  explicit Operand(const at::Tensor& x)
      : memory(x), rows(x.numel() / x.size(-1)), columns(x.size(-1)), stride(columns) {
    if (x.is_contiguous()) {
      return;
    }
    memory = x.detach().reshape({-1, x.size(-1)});
    if (memory.stride(1) != 1 && memory.stride(0) != 1) {
      memory = memory.clone(at::MemoryFormat::Contiguous);
    }
    transposed = memory.stride(1) != 1;
    stride = memory.stride(transposed ? 1 : 0);
  }

  Operand t() const {
    Operand other = *this;
    std::swap(other.rows, other.columns);
    other.transposed = !transposed;
    return other;
  }

  kernel::Factor factor() const { return {memory.const_data_ptr<float>(), stride, transposed}; }

  at::Tensor memory;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t stride;
  bool transposed = false;
};

/// a b + bias + addend, whose rows take the sizes `leading`.
at::Tensor product(const Operand& a, const Operand& b, at::IntArrayRef leading,
                   const Finish& finish = {}, const at::Tensor& bias = {},
                   const at::Tensor& addend = {}) {
  std::vector<std::int64_t> sizes = leading.vec();
  sizes.push_back(b.columns);
  at::Tensor out = on_huge_pages(at::empty(sizes, a.memory.options()));
  kernel::MatrixProduct product{.rows = a.rows,
                                .columns = b.columns,
                                .depth = a.columns,
                                .a = a.factor(),
                                .b = b.factor(),
                                .bias = floats_of(bias),
                                .c = floats_of(out),
                                .addend = floats_of(addend)};
  if (finish) {
    product.finish = [&](kernel::Range elements) { finish(product.c, elements); };
  }
  kernel::multiply(product, torch_workers());
  return out;
}

at::IntArrayRef leading_sizes(const at::Tensor& x) { return x.sizes().slice(0, x.dim() - 1); }

}  // namespace

bool kernel_beats_blas([[maybe_unused]] std::int64_t rows,
                       [[maybe_unused]] const at::Tensor& weight) {
#ifdef __x86_64__
  constexpr std::int64_t kLongSide = 256;  // beyond this, MKL's own packing pays for itself
  static const bool kMklOnAmd = __builtin_cpu_is("amd") && at::hasMKL();
  const std::string_view target = kernel::simd_target();
  if (!target.starts_with("AVX")) {
    return false;
  }
  const std::int64_t out = weight.size(0);
  const std::int64_t in = weight.size(1);
  return kernel::packs_at_once(in, out) ||
         (kMklOnAmd && (target != "AVX2" || std::min({rows, out, in}) <= kLongSide));
#else
  return false;
#endif
}

at::Tensor projected(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                     const at::Tensor& addend, const Finish& finish) {
  return product(Operand(x), Operand(weight).t(), leading_sizes(x), finish, dense(bias),
                 dense(addend));
}

at::Tensor matrix_product(const at::Tensor& a, const at::Tensor& b, const Finish& finish) {
  return product(Operand(a), Operand(b), leading_sizes(a), finish);
}

at::Tensor weight_gradient(const at::Tensor& grad, const at::Tensor& x) {
  return product(Operand(grad).t(), Operand(x), grad.size(-1));
}

at::Tensor bias_gradient(const at::Tensor& grad) {
  const std::int64_t width = grad.size(-1);
  at::Tensor sums = at::empty({width}, grad.options());
  kernel::sum_rows(floats_of(dense(grad)), grad.numel() / width, width, floats_of(sums),
                   torch_workers());
  return sums;
}

}  // namespace headwise::ops
