#include "headwise/nn/convert.h"

#include "nn/module_options.h"

namespace headwise {
namespace {

template <class To, class From>
To converted(const From& from, const MultiHeadAttentionOptions& options, const StateDict& state) {
  To to(options);
  to->to(from->linear_o->weight.device(), from->linear_o->weight.scalar_type());
  to->load_state_dict(state);
  to->train(from->is_training());
  to->set_head_gate(from->head_gate());
  return to;
}

}  // namespace

MultiHeadAttention to_fused(const PerHeadMultiHeadAttention& per_head) {
  return converted<MultiHeadAttention>(per_head, per_head->options, per_head->state_dict());
}

PerHeadMultiHeadAttention to_per_head(const MultiHeadAttention& fused) {
  MultiHeadAttentionOptions options = fused->options;
  const std::int64_t kv_heads = nn::filled(options.num_kv_heads());
  StateDict state = fused->state_dict();
  for (auto& [name, tensor] : state) {
    if (name.starts_with("W_k") || name.starts_with("W_v")) {
      tensor = tensor.unflatten(0, {kv_heads, -1})
                   .repeat_interleave(options.num_heads() / kv_heads, 0)
                   .flatten(0, 1);
    }
  }
  options.num_kv_heads(options.num_heads());
  return converted<PerHeadMultiHeadAttention>(fused, options, state);
}

}  // namespace headwise
