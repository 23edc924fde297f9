#include "nn/inputs.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "ops/autocast.h"

namespace headwise::nn {
namespace {

void check_input(const char* module, const char* name, const at::Tensor& input,
                 const at::Tensor& weight) {
  TORCH_CHECK(input.defined(), module, ": ", name, " must be a defined tensor");
  const std::int64_t width = weight.size(1);
  TORCH_CHECK((input.dim() == 2 || input.dim() == 3) && input.size(-1) == width, module, ": ", name,
              " must be [batch, length, ", width, "] or [length, ", width, "], but got ",
              input.sizes());
  TORCH_CHECK(input.device() == weight.device(), module, ": ", name,
              " must be on the module's device, ", weight.device(), ", but is on ", input.device());
  const bool autocast = ops::autocast_is_on(input.device().type()) && input.is_floating_point() &&
                        input.scalar_type() != at::kDouble && weight.scalar_type() != at::kDouble;
  TORCH_CHECK(autocast || input.scalar_type() == weight.scalar_type(), module, ": ", name,
              " must have the module's type, ", weight.scalar_type(), ", but is ",
              input.scalar_type());
}

void check_together(const char* module, const at::Tensor& query, const at::Tensor& key,
                    const at::Tensor& value) {
  const auto leading = [](const at::Tensor& x, std::int64_t without) {
    return x.sizes().slice(0, x.dim() - without);
  };
  TORCH_CHECK(leading(query, 2) == leading(key, 2) && leading(key, 1) == leading(value, 1), module,
              ": query, key and value must have the same batch size, and key and value the same "
              "length, but got query ",
              query.sizes(), ", key ", key.sizes(), ", value ", value.sizes());
}

/// Attention ignores padding, but a projection's weight gradient would multiply a NaN or an
/// infinity there by 0, and get NaN.
at::Tensor with_finite_padding(const at::Tensor& input, const at::Tensor& key_mask) {
  // A key_mask that does not fit is left for `attention` to refuse.
  if (!input.defined() || !key_mask.defined() || key_mask.scalar_type() != at::kBool ||
      key_mask.device() != input.device() || key_mask.numel() * input.size(-1) != input.numel()) {
    return input;
  }
  const at::Tensor real = key_mask.reshape(input.sizes().slice(0, input.dim() - 1)).unsqueeze(-1);
  return at::where(real | input.isfinite(), input, 0);
}

}  // namespace

AttentionOptions with_dropout(AttentionOptions call, bool training, double module_dropout) {
  TORCH_CHECK(call.dropout() >= 0 && call.dropout() < 1,
              "headwise::attention: dropout must be in [0, 1), but is ", call.dropout());
  const double rate = call.dropout() > 0 ? call.dropout() : module_dropout;
  call.dropout(training ? rate : 0);
  return call;
}

Inputs checked_inputs(const char* module, const Inputs& given,
                      const std::array<torch::nn::Linear, 3>& layers) {
  const auto& [query, key, value, call] = given;
  check_input(module, "query", query, layers[0]->weight);
  check_input(module, "key", key, layers[1]->weight);
  if (value.defined()) {
    check_input(module, "value", value, layers[2]->weight);
  }
  check_together(module, query, key, value.defined() ? value : key);
  const at::Tensor finite_key = with_finite_padding(key, call.key_mask());
  return {query.is_same(key) ? finite_key : query, finite_key,
          value.is_same(key) ? finite_key : with_finite_padding(value, call.key_mask()), call};
}

}  // namespace headwise::nn
