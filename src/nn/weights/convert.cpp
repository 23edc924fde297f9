#include "headwise/nn/convert.h"

#include "nn/module_options.h"
#include "nn/weights/parts.h"

namespace headwise {
namespace {

at::Tensor parameter_of(const at::Tensor& part) {
  return part.is_view() ? at::Tensor(part._base()) : part;
}

/// One fused parameter holds several heads' weights, and so they must agree.
void freeze_alike(const Projections& from, const Projections& to) {
  std::map<const c10::TensorImpl*, bool> trains;
  const auto follow = [&](const nn::Parts& sources, const nn::Parts& targets) {
    for (std::size_t i = 0; i < std::max(sources.size(), targets.size()); ++i) {
      const bool wanted = parameter_of(sources[i % sources.size()]).requires_grad();
      const at::Tensor target = parameter_of(targets[i % targets.size()]);
      TORCH_CHECK(
          trains.emplace(target.unsafeGetTensorImpl(), wanted).first->second == wanted,
          "headwise::to_fused: only some of W_Q, W_K and W_V, or of their heads, are frozen, "
          "but the fused form keeps them in one parameter");
      target.requires_grad_(wanted);
    }
  };
  for (const Projection each :
       {Projection::Query, Projection::Key, Projection::Value, Projection::Output}) {
    follow(nn::Storage::of(from, each).weights, nn::Storage::of(to, each).weights);
    follow(nn::Storage::of(from, each).biases, nn::Storage::of(to, each).biases);
  }
}

template <class To, class From>
To converted(const From& from, const MultiHeadAttentionOptions& options, const StateDict& state) {
  To to(options);
  to->to(from->linear_o->weight.device(), from->linear_o->weight.scalar_type());
  to->load_state_dict(state);
  freeze_alike(*from, *to);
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
