#include "nn/inputs.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "ops/autocast.h"

namespace headwise::nn {
namespace {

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

/// Of an option that begins [B,H,L]; else -1.
std::int64_t dimensions_with_heads(std::string_view name) {
  if (name == "key_ranges") {
    return 5;
  }
  return name == "mask" || name == "bias" ? 4 : -1;
}

}  // namespace

void check_input(const char* module, const char* name, const at::Tensor& input, std::int64_t width,
                 const at::Tensor& weight) {
  TORCH_CHECK(input.defined(), module, ": ", name, " must be a defined tensor");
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

AttentionOptions with_dropout(AttentionOptions call, bool training, double module_dropout) {
  TORCH_CHECK(call.dropout() >= 0 && call.dropout() < 1,
              "headwise::attention: dropout must be in [0, 1), but is ", call.dropout());
  const double rate = call.has_dropout() ? call.dropout() : module_dropout;
  call.dropout(training ? rate : 0);
  return call;
}

void refuse_segments(const char* module, const AttentionOptions& call) {
  TORCH_CHECK(!call.segments().defined() || call.query_segments().defined(), module,
              ": segments number the tokens of one sequence, but query and key differ; in "
              "cross-attention, give query_segments too");
}

at::Tensor with_finite_padding(const at::Tensor& input, const at::Tensor& key_mask) {
  // A key_mask that does not fit is left for `attention` to refuse.
  if (!input.defined() || !key_mask.defined() || key_mask.scalar_type() != at::kBool ||
      key_mask.device() != input.device() ||
      key_mask.sym_numel() * input.sym_size(-1) != input.sym_numel()) {
    return input;
  }
  const at::Tensor real = key_mask.reshape_symint(input.sym_sizes().slice(0, input.dim() - 1));
  return at::where(real.unsqueeze(-1) | input.isfinite(), input, 0);
}

at::Tensor for_all_heads(std::string_view name, const at::Tensor& option, bool batched) {
  if (option.dim() == dimensions_with_heads(name) - 1) {
    return option.unsqueeze(1);  // [B,L,S] -> [B,1,L,S]
  }
  const bool lacks_batch =
      (name == "key_mask" || name.ends_with("segments")) && !batched && option.dim() == 1;
  return lacks_batch ? option.unsqueeze(0) : option;
}

at::Tensor for_one_head(std::string_view name, const at::Tensor& option, std::int64_t head,
                        std::int64_t heads) {
  const bool of_scores = option.dim() == dimensions_with_heads(name) && option.sym_size(1) != 1;
  if (!of_scores && name != "alibi" && name != "sinks" && name != "relative_bias") {
    return option;
  }
  const std::int64_t dim = of_scores ? 1 : 0;
  TORCH_CHECK(option.dim() > dim && option.sym_size(dim) == heads,
              "headwise::PerHeadMultiHeadAttention: dimension ", dim, " of ", name,
              " must count the ", heads, " heads, but got ", option.sym_sizes());
  return option.narrow(dim, head, 1);
}

Inputs checked_inputs(const char* module, const Inputs& given,
                      const std::array<torch::nn::Linear, 3>& layers) {
  const auto& [query, key, value, call] = given;
  check_input(module, "query", query, layers[0]->weight.size(1), layers[0]->weight);
  check_input(module, "key", key, layers[1]->weight.size(1), layers[1]->weight);
  if (value.defined()) {
    check_input(module, "value", value, layers[2]->weight.size(1), layers[2]->weight);
  }
  check_together(module, query, key, value.defined() ? value : key);
  if (call.segments().defined() && !call.query_segments().defined() && !query.is_same(key) &&
      !query.equal(key)) {
    refuse_segments(module, call);
  }
  const at::Tensor finite_key = with_finite_padding(key, call.key_mask());
  return {query.is_same(key) ? finite_key : query, finite_key,
          value.is_same(key) ? finite_key : with_finite_padding(value, call.key_mask()), call};
}

}  // namespace headwise::nn
