#include "ops/linear.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/custom_function.h>

#include <string_view>

#include "kernel/kernel.h"
#include "ops/autocast.h"
#include "ops/workers.h"

namespace headwise::ops {
namespace {

bool kernel_beats_blas() {
#ifdef __x86_64__
  static const bool kBeats = __builtin_cpu_is("amd") && at::hasMKL() &&
                             std::string_view(kernel::simd_target()).starts_with("AVX");
  return kBeats;
#else
  return false;
#endif
}

bool is_plain_float(const at::Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kFloat && x.layout() == at::kStrided &&
         x.numel() > 0 && !x.is_neg() && !x._is_zerotensor() && !x._fw_grad(/*level=*/0).defined();
}

/// Copies `matrix` if neither its rows nor its columns are dense.
kernel::Factor as_factor(at::Tensor& matrix) {
  if (matrix.stride(1) != 1 && matrix.stride(0) != 1) {
    matrix = matrix.clone(at::MemoryFormat::Contiguous);
  }
  const bool transposed = matrix.stride(1) != 1;
  return {matrix.const_data_ptr<float>(), matrix.stride(transposed ? 1 : 0), transposed};
}

at::Tensor as_rows(const at::Tensor& x) { return x.reshape({-1, x.size(-1)}); }

at::Tensor compute_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  at::Tensor a = as_rows(x);
  at::Tensor b = weight.t();
  const at::Tensor dense_bias = bias.defined() ? bias.contiguous() : bias;
  at::DimVector sizes(x.sizes());
  sizes.back() = weight.size(0);
  at::Tensor out = at::empty(sizes, x.options());
  kernel::multiply({.rows = a.size(0),
                    .columns = b.size(1),
                    .depth = a.size(1),
                    .a = as_factor(a),
                    .b = as_factor(b),
                    .bias = bias.defined() ? dense_bias.const_data_ptr<float>() : nullptr,
                    .c = out.data_ptr<float>()},
                   torch_workers());
  return out;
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

  /// Made of differentiable operations, so higher derivatives follow.
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& grads) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    const at::Tensor& grad = grads[0];
    const bool for_bias = context->saved_data["has_bias"].toBool() && context->needs_input_grad(2);
    return {context->needs_input_grad(0) ? ops::linear(grad, saved[1].t()) : at::Tensor(),
            context->needs_input_grad(1) ? matrix_product(as_rows(grad).t(), as_rows(saved[0]))
                                         : at::Tensor(),
            for_bias ? as_rows(grad).sum(0) : at::Tensor()};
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
  const bool suits_kernel =
      kernel_beats_blas() && is_plain_float(x) && is_plain_float(weight) &&
      !autocast_is_on(at::kCPU) && x.dim() >= 2 && weight.dim() == 2 &&
      x.size(-1) == weight.size(1) &&
      (!bias.defined() || (is_plain_float(bias) && bias.sizes() == weight.sizes().slice(0, 1)));
  return suits_kernel ? linear_in_kernel(x, weight, bias) : at::linear(x, weight, bias);
}

}  // namespace headwise::ops
