#include "headwise/nn/multi_head_base.h"

#include <ATen/TensorOperators.h>

#include "nn/module_options.h"
#include "nn/weights/parts.h"

namespace headwise {
namespace {

constexpr const char* kOptionsName = "headwise::MultiHeadAttentionOptions";

MultiHeadAttentionOptions with_defaults(MultiHeadAttentionOptions options) {
  const std::int64_t heads = options.num_heads();
  const std::int64_t kv_heads = options.num_kv_heads().value_or(heads);
  nn::check_positive(kOptionsName, "num_heads", heads);
  TORCH_CHECK(kv_heads > 0 && heads % kv_heads == 0, kOptionsName,
              ": num_kv_heads must divide num_heads, but they are ", kv_heads, " and ", heads);
  TORCH_CHECK((options.d_k() && options.d_v()) || options.d_model() % heads == 0, kOptionsName,
              ": num_heads must divide d_model unless d_k and d_v are both set, but they are ",
              heads, " and ", options.d_model());
  TORCH_CHECK(options.qk_norm() || !options.qk_gain(), kOptionsName, ": qk_gain needs qk_norm");
  options.num_kv_heads(kv_heads);
  options.d_k(options.d_k().value_or(options.d_model() / heads));
  options.d_v(options.d_v().value_or(options.d_model() / heads));
  return nn::completed(kOptionsName, options);
}

}  // namespace

MultiHeadAttentionBase::MultiHeadAttentionBase(const MultiHeadAttentionOptions& module_options)
    : options(with_defaults(module_options)) {}

void MultiHeadAttentionBase::set_head_gate(const at::Tensor& gate) {
  TORCH_CHECK(!gate.defined() || gate.sizes() == at::IntArrayRef{options.num_heads()},
              "headwise: the head gate must be [H] = [", options.num_heads(), "], but got ",
              gate.sizes());
  head_gate_ = gate.defined() && !gate.is_floating_point() ? gate.to(at::kFloat) : gate;
}

void MultiHeadAttentionBase::save_gate(torch::serialize::OutputArchive& archive) const {
  if (head_gate_.defined()) {
    archive.write(nn::kGateName, head_gate_.detach(), /*is_buffer=*/true);
  }
}

void MultiHeadAttentionBase::load_gate(torch::serialize::InputArchive& archive) {
  if (at::Tensor gate; archive.try_read(nn::kGateName, gate, /*is_buffer=*/true)) {
    nn::Gates gates;
    nn::load_parts("headwise", {{nn::kGateName, {gates.place_for(*this)}}},
                   {{nn::kGateName, gate}});
    gates.set();
  }
}

at::Tensor MultiHeadAttentionBase::gated(const at::Tensor& concatenated) const {
  if (!head_gate_.defined()) {
    return concatenated;
  }
  const at::Tensor gate = head_gate_.to(concatenated.device(), concatenated.scalar_type());
  return concatenated * gate.repeat_interleave(nn::filled(options.d_v()), 0);
}

}  // namespace headwise
