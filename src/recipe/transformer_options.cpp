#include "headwise/recipe/transformer_options.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace headwise {
namespace {

void check_rotary_fields(const TransformerOptions& model) {
  const auto of_stretch = [](const TransformerOptions& x) {
    return std::tie(x.rotary_context, x.rotary_few_turns, x.rotary_many_turns);
  };
  const auto others = [](const TransformerOptions& x) {
    return std::tie(x.rotary_base, x.rotary_pairing, x.rotary_width, x.rotary_stretch);
  };
  const TransformerOptions defaults;
  const std::int64_t head = model.width_of_a_head();
  TORCH_CHECK(model.positions == Positions::Rotary || others(model) == others(defaults),
              "model.rotary_base, rotary_pairing, rotary_width and rotary_stretch need "
              "model.positions to be rotary");
  TORCH_CHECK(model.positions != Positions::Rotary || model.rotary_width > 0 || head % 2 == 0,
              "rotary positions need an even ",
              model.head_width > 0 ? "model.head_width" : "model.width / model.heads",
              ", but that is ", head);
  TORCH_CHECK(model.rotary_width % 2 == 0 && model.rotary_width <= head,
              "model.rotary_width must be even, and at most a head's width of ", head, ", but is ",
              model.rotary_width);
  TORCH_CHECK(model.rotary_stretch != 1 || of_stretch(model) == of_stretch(defaults),
              "model.rotary_context, rotary_few_turns and rotary_many_turns need a "
              "model.rotary_stretch other than 1");
  TORCH_CHECK(model.rotary_few_turns < model.rotary_many_turns,
              "model.rotary_few_turns must be below model.rotary_many_turns, but they are ",
              model.rotary_few_turns, " and ", model.rotary_many_turns);
}

}  // namespace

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
  check_size("rotary_width", rotary_width, 0);
  check_size("rotary_context", rotary_context, 1);
  check_rotary_fields(*this);
  TORCH_CHECK(!qk_gain || (qk_norm && attention == AttentionForm::Fused),
              "model.qk_gain needs model.qk_norm, and fused attention");
  TORCH_CHECK(mlp != Mlp::None || mlp_width == 0, "model.mlp_width is ", mlp_width,
              ", but model.mlp is none; set it to 0");
  TORCH_CHECK(head != Head::Label || tied, "model.tied is not for labels, which have no embedding");
  TORCH_CHECK(dropout >= 0 && dropout < 1, "model.dropout must be in [0, 1), but is ", dropout);
  for (const auto& [name, value] : {std::pair{"init_std", init_std},
                                    {"embedding_std", embedding_std},
                                    {"rotary_base", rotary_base},
                                    {"rotary_stretch", rotary_stretch},
                                    {"rotary_few_turns", rotary_few_turns},
                                    {"rotary_many_turns", rotary_many_turns},
                                    {"norm_epsilon", norm_epsilon}}) {
    TORCH_CHECK(value > 0 && std::isfinite(value), "model.", name, " must be positive, but is ",
                value);
  }
}

RotaryOptions TransformerOptions::rotary() const {
  RotaryOptions options = RotaryOptions().pairing(rotary_pairing);
  if (rotary_stretch == 1) {
    return options.base(rotary_base)
        .width(rotary_width > 0 ? std::optional(rotary_width) : std::nullopt);
  }
  // A pair that makes few turns in the first context is slowed, and one that makes many is not.
  const std::int64_t pairs = (rotary_width > 0 ? rotary_width : width_of_a_head()) / 2;
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    const double frequency = std::pow(rotary_base, static_cast<double>(-pair) / pairs);
    const double turns = frequency * static_cast<double>(rotary_context) / (2 * std::numbers::pi);
    const double kept = (turns - rotary_few_turns) / (rotary_many_turns - rotary_few_turns);
    options.frequencies().push_back(
        std::lerp(frequency / rotary_stretch, frequency, std::clamp(kept, 0.0, 1.0)));
  }
  return options;
}

double TransformerOptions::parameter_count() const {
  const auto e = static_cast<double>(width);
  const auto hidden = static_cast<double>(hidden_width());
  const auto linear = [&](double in, double out) { return (in + (bias ? 1 : 0)) * out; };
  const double norm_size = bias && norm == Norm::Layer ? 2 * e : e;
  const auto query_width = static_cast<double>(width_of_a_head() * heads);
  const auto kv_width = static_cast<double>(width_of_a_head() * key_value_heads());

  const double projected = query_width + 2 * kv_width;
  const double attend = norm_size + (e + (bias || qkv_bias ? 1 : 0)) * projected +
                        (qk_gain ? 2 * static_cast<double>(width_of_a_head()) : 0) +
                        linear(query_width, e);
  const bool is_gated = mlp >= Mlp::SwiGlu;
  const double transform =
      norm_size + linear(e, is_gated ? 2 * hidden : hidden) + linear(hidden, e);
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
