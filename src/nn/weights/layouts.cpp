// The names that a multi-head module's weights have in each layout, for saving and for loading.
#include <algorithm>

#include "headwise/nn/multi_head_attention.h"
#include "nn/module_options.h"
#include "nn/weights/parts.h"

namespace headwise {
namespace {

constexpr std::array kInputProjections{Projection::Query, Projection::Key, Projection::Value};

void check_layout_fits(WeightLayout layout, const MultiHeadAttentionOptions& options) {
  const std::int64_t heads = options.num_heads();
  TORCH_CHECK(layout == WeightLayout::Separate || layout == WeightLayout::Fused ||
                  options.num_kv_heads() == heads,
              "headwise: only the Separate (W_q.weight, ...) and Fused layouts hold grouped heads, "
              "but this "
              "module has ",
              heads, " query heads over ", nn::filled(options.num_kv_heads()));
  const std::int64_t d_k = nn::filled(options.d_k());
  const std::int64_t d_v = nn::filled(options.d_v());
  TORCH_CHECK(layout != WeightLayout::PyTorch || (d_k == d_v && d_k * heads == options.d_model()),
              "headwise: nn.MultiheadAttention's layout needs d_k = d_v = d_model / num_heads, but "
              "d_k is ",
              d_k, ", d_v ", d_v, ", d_model ", options.d_model(), " and num_heads ", heads);
}

}  // namespace

WeightLayout nn::likeliest_layout(const StateDict& state, const std::string& prefix) {
  std::array<int, 4> votes{};
  const auto vote = [&](WeightLayout layout, bool belongs) {
    votes.at(static_cast<int>(layout)) += belongs ? 1 : 0;
  };
  for (auto entry = state.lower_bound(prefix);
       entry != state.end() && entry->first.starts_with(prefix); ++entry) {
    const std::string_view name = std::string_view(entry->first).substr(prefix.size());
    vote(WeightLayout::Separate, name.starts_with("W_"));
    vote(WeightLayout::PerHead, name.starts_with("heads.") || name.starts_with("linear_o."));
    vote(WeightLayout::PyTorch, name.find("_proj") != std::string::npos);
    vote(WeightLayout::Fused, name.starts_with("linear_"));
  }
  return static_cast<WeightLayout>(std::ranges::max_element(votes) - votes.begin());
}

nn::NamedParts nn::parts_of(const MultiHeadAttentionBase& module, WeightLayout layout) {
  const MultiHeadAttentionOptions& options = module.options;
  check_layout_fits(layout, options);
  NamedParts weights;
  const auto add = [&](const std::string& weight_prefix, const std::string& bias_prefix,
                       Projection projection, std::optional<std::int64_t> head = {}) {
    const auto append = [&](const std::string& name, Term term) {
      std::ranges::copy(parts_of(module, projection, term, head),
                        std::back_inserter(weights[name]));
    };
    append(weight_prefix + "weight", Term::Weight);
    if (projection == Projection::Output ? has_output_bias(options) : options.bias()) {
      append(bias_prefix + "bias", Term::Bias);
    }
  };
  const bool one_width = options.kdim() == options.d_model() && options.vdim() == options.d_model();
  for (const Projection projection : kInputProjections) {
    const char letter = "qkv"[static_cast<int>(projection)];
    if (layout == WeightLayout::Separate) {
      add(c10::str("W_", letter, "."), c10::str("W_", letter, "."), projection);
    } else if (layout == WeightLayout::PyTorch) {
      add(one_width ? "in_proj_" : c10::str(letter, "_proj_"), "in_proj_", projection);
    } else if (layout == WeightLayout::Fused) {
      const std::string prefix = one_width ? "linear_qkv." : c10::str("linear_", letter, ".");
      add(prefix, prefix, projection);
    }
    for (std::int64_t head = 0; layout == WeightLayout::PerHead && head < options.num_heads();
         ++head) {
      const std::string prefix = c10::str("heads.", head, ".linear_", letter, ".");
      add(prefix, prefix, projection, head);
    }
  }
  const char* output =
      std::array{"W_o.", "linear_o.", "out_proj.", "linear_o."}.at(static_cast<int>(layout));
  add(output, output, Projection::Output);
  if (options.qk_gain()) {
    const auto& fused = dynamic_cast<const MultiHeadAttentionImpl&>(module);
    weights.insert({{"q_gain", {fused.q_gain}}, {"k_gain", {fused.k_gain}}});
  }
  return weights;
}

StateDict MultiHeadAttentionBase::state_dict(WeightLayout layout) const {
  nn::NamedParts weights = nn::parts_of(*this, layout);
  if (head_gate().defined()) {
    weights[nn::kGateName] = {head_gate()};
  }
  return nn::copies_of(weights);
}

void MultiHeadAttentionBase::load_state_dict(const StateDict& state) {
  nn::NamedParts weights = nn::parts_of(*this, nn::likeliest_layout(state));
  nn::Gates gates;
  if (state.contains(nn::kGateName)) {
    weights[nn::kGateName] = {gates.place_for(*this)};
  }
  nn::load_parts("headwise", weights, state);
  gates.set();
}

}  // namespace headwise
