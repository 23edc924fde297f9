#include "ops/layers/linear.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <string_view>

#include "kernel/cpu/product/product.h"
#include "ops/autocast.h"
#include "ops/cpu.h"

namespace headwise::ops {
namespace {

/// Whether to prefer the kernel for a product whose shortest side is this long.
bool kernel_beats_blas([[maybe_unused]] std::int64_t shortest_side) {
#ifdef __x86_64__
  constexpr std::int64_t kLongSide = 256;  // beyond this, MKL's own packing pays for itself
  static const bool kMklOnAmd = __builtin_cpu_is("amd") && at::hasMKL();
  const std::string_view target = kernel::simd_target();
  return kMklOnAmd &&
         (target.starts_with("AVX3") || (target == "AVX2" && shortest_side <= kLongSide));
#else
  return false;
#endif
}

at::Tensor as_rows(const at::Tensor& x) { return x.reshape({-1, x.size(-1)}); }

/// A tensor [..., columns] as a matrix. In a small product, making views would take a real
/// share of the time, so this makes none for a dense tensor or a transpose.
struct Operand {
  explicit Operand(const at::Tensor& x)
      : memory(x), rows(x.numel() / x.size(-1)), columns(x.size(-1)), stride(columns) {
    if (x.is_contiguous()) {
      return;
    }
    memory = as_rows(x);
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

/// a b + bias, whose rows take the sizes `leading`.
at::Tensor product(const Operand& a, const Operand& b, at::IntArrayRef leading,
                   const at::Tensor& bias = {}) {
  const at::Tensor dense_bias = bias.defined() ? bias.contiguous() : bias;
  at::DimVector sizes(leading);
  sizes.push_back(b.columns);
  at::Tensor out = at::empty(sizes, a.memory.options());
  kernel::multiply({.rows = a.rows,
                    .columns = b.columns,
                    .depth = a.columns,
                    .a = a.factor(),
                    .b = b.factor(),
                    .bias = bias.defined() ? dense_bias.const_data_ptr<float>() : nullptr,
                    .c = out.data_ptr<float>()},
                   torch_workers());
  return out;
}

at::IntArrayRef leading_sizes(const at::Tensor& x) { return x.sizes().slice(0, x.dim() - 1); }

at::Tensor compute_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  return product(Operand(x), Operand(weight).t(), leading_sizes(x), bias);
}

struct Linear : torch::autograd::Function<Linear> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
    // As in LibTorch, each factor is kept only for the gradient of the other.
    context->save_for_backward(
        {weight.requires_grad() ? x : at::Tensor(), x.requires_grad() ? weight : at::Tensor()});
    context->saved_data["has_bias"] = bias.has_value();
    return compute_linear(x, weight, bias.value_or(at::Tensor()));
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& grads) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& weight = saved[1];
    const at::Tensor& grad = grads[0];
    const bool in_kernel = suits_backward_kernel(grad);
    std::vector<at::Tensor> results(3);
    if (context->needs_input_grad(0)) {
      results[0] = in_kernel ? product(Operand(grad), Operand(weight), leading_sizes(grad))
                             : grad.matmul(weight);
    }
    if (context->needs_input_grad(1)) {
      results[1] = in_kernel ? product(Operand(grad).t(), Operand(x), grad.size(-1))
                             : as_rows(grad).t().mm(as_rows(x));
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      results[2] = as_rows(grad).sum(0);
    }
    return results;
  }
};

}  // namespace

at::Tensor linear_in_kernel(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  if (!at::GradMode::is_enabled()) {
    return compute_linear(x, weight, bias);
  }
  return Linear::apply(x, weight, bias.defined() ? std::optional(bias) : std::nullopt);
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  const bool in_kernel =
      suits_kernel(x) && suits_kernel(weight) && !autocast_is_on(at::kCPU) && x.dim() >= 2 &&
      weight.dim() == 2 && x.size(-1) == weight.size(1) &&
      kernel_beats_blas(std::min({x.numel() / x.size(-1), weight.size(0), weight.size(1)})) &&
      (!bias.defined() || (suits_kernel(bias) && bias.sizes() == weight.sizes().slice(0, 1)));
  return in_kernel ? linear_in_kernel(x, weight, bias) : at::linear(x, weight, bias);
}

}  // namespace headwise::ops
