#include "headwise/recipe/transformer_options.h"

#include <c10/util/Exception.h>

#include <cmath>

namespace headwise {

void TransformerOptions::check() const {
  const auto check_size = [](const char* name, std::int64_t size, std::int64_t least) {
    TORCH_CHECK(size >= least && size <= INT32_MAX, "model.", name, " must be from ", least, " to ",
                INT32_MAX, ", but is ", size);
  };
  check_size("vocab_size", vocab_size, 1);
  check_size("answer_vocab_size", answer_vocab_size, head == Head::NextToken ? 0 : 1);
  check_size("context", context, 1);
  check_size("layers", layers, 1);
  check_size("heads", heads, 1);
  check_size("width", width, 1);
  check_size("kv_heads", kv_heads, 0);
  check_size("mlp_width", mlp_width, 0);
  check_size("window", window, 0);
  check_size("head_width", head_width, 0);
  TORCH_CHECK(head_width > 0 || width % heads == 0,
              "model.heads must divide model.width unless model.head_width is set, but they are ",
              heads, " and ", width);
  TORCH_CHECK(heads % key_value_heads() == 0,
              "model.kv_heads must divide model.heads, but they are ", kv_heads, " and ", heads);
  TORCH_CHECK(attention == AttentionForm::Fused || key_value_heads() == heads,
              "model.kv_heads below model.heads needs fused attention, not per-head");
  constexpr std::int64_t kMostHeadModules = 1 << 14;
  TORCH_CHECK(
      attention == AttentionForm::Fused || layers * heads <= kMostHeadModules,
      "per-head attention has a module for each head, so model.layers times model.heads may be ",
      kMostHeadModules, " at most, but is ", layers * heads);
  TORCH_CHECK(positions != Positions::Rotary || width_of_a_head() % 2 == 0,
              "rotary positions need an even ",
              head_width > 0 ? "model.head_width" : "model.width / model.heads", ", but that is ",
              width_of_a_head());
  const TransformerOptions defaults;
  TORCH_CHECK(positions == Positions::Rotary || (rotary_base == defaults.rotary_base &&
                                                 rotary_pairing == defaults.rotary_pairing),
              "model.rotary_base and model.rotary_pairing need model.positions to be rotary");
  TORCH_CHECK(mlp != Mlp::None || mlp_width == 0, "model.mlp_width is ", mlp_width,
              ", but model.mlp is none; set it to 0");
  TORCH_CHECK(head != Head::Label || tied, "model.tied is not for labels, which have no embedding");
  TORCH_CHECK(dropout >= 0 && dropout < 1, "model.dropout must be in [0, 1), but is ", dropout);
  for (const auto& [name, value] : {std::pair{"init_std", init_std},
                                    {"embedding_std", embedding_std},
                                    {"rotary_base", rotary_base},
                                    {"norm_epsilon", norm_epsilon}}) {
    TORCH_CHECK(value > 0 && std::isfinite(value), "model.", name, " must be positive, but is ",
                value);
  }
}

double TransformerOptions::parameter_count() const {
  const auto e = static_cast<double>(width);
  const auto hidden = static_cast<double>(hidden_width());
  const auto linear = [&](double in, double out) { return (in + (bias ? 1 : 0)) * out; };
  const double norm_size = bias && norm == Norm::Layer ? 2 * e : e;
  const auto query_width = static_cast<double>(width_of_a_head() * heads);
  const auto kv_width = static_cast<double>(width_of_a_head() * key_value_heads());

  const double attend = norm_size + linear(e, query_width + 2 * kv_width) + linear(query_width, e);
  const double transform =
      norm_size + linear(e, mlp == Mlp::SwiGlu ? 2 * hidden : hidden) + linear(hidden, e);
  const auto stack = [&](std::int64_t tokens, double attentions) {
    const double layer = attentions * attend + (mlp == Mlp::None ? 0 : transform);
    return static_cast<double>(tokens + (positions == Positions::Learned ? context : 0)) * e +
           static_cast<double>(layers) * layer + norm_size;
  };
  const double for_each_logit = head == Head::Label ? e + 1 : e * (tied ? 0 : 1);
  return stack(vocab_size, 1) + (head == Head::Decoder ? stack(answer_vocab_size, 2) : 0) +
         for_each_logit * static_cast<double>(logit_count());
}

double TransformerOptions::working_bytes(double input_tokens, double target_tokens) const {
  constexpr double kBytesOfAModule = 3e4;  // of a layer, or of a head that is a module
  const double layer = 4 * static_cast<double>(width + width_of_a_head() * heads) +
                       (mlp == Mlp::None ? 0 : 2 * static_cast<double>(hidden_width()));
  // A decoder's layer is half as large again as any other.
  const double tokens = input_tokens + (head == Head::Decoder ? 1.5 * target_tokens : 0);
  const double floats = tokens * static_cast<double>(layers) * layer +
                        3 * target_tokens * static_cast<double>(logit_count());
  const std::int64_t modules =
      attention_modules() * (attention == AttentionForm::Fused ? 1 : 1 + heads);
  return floats * sizeof(float) + kBytesOfAModule * static_cast<double>(modules);
}

}  // namespace headwise
