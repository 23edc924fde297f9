#pragma once

#include <cstdint>

#include "headwise/nn/layer_choices.h"
#include "headwise/ops/layers/rotary.h"

namespace headwise {

/// What a model makes of its input.
enum class Head : std::uint8_t {
  NextToken,  ///< At each place, the token that follows.
  Decoder,    ///< An answer in tokens of its own, which a decoder writes.
  Label,      ///< One label, from the mean of the input's states.
};
enum class Positions : std::uint8_t { Learned, Sinusoidal, Rotary, Alibi, None };
enum class Mlp : std::uint8_t { Gelu, GeluTanh, Relu, SquaredRelu, SwiGlu, GeGlu, GeGluTanh, None };

/// The `model` part of a recipe; docs/recipes.md describes each field.
struct TransformerOptions {
  std::int64_t vocab_size = 0;         ///< Of the input. It and the next two come from the data.
  std::int64_t answer_vocab_size = 0;  ///< A decoder's tokens, or the labels.
  Head head = Head::NextToken;
  std::int64_t context = 64;
  std::int64_t layers = 4;
  std::int64_t heads = 4;
  std::int64_t kv_heads = 0;  ///< 0: as many as `heads`.
  std::int64_t width = 128;
  std::int64_t head_width = 0;  ///< 0: `width / heads`.
  std::int64_t mlp_width = 0;   ///< 0: four times `width`.
  std::int64_t window = 0;      ///< 0: none.
  bool causal = true;           ///< A decoder always is.
  Positions positions = Positions::Learned;
  RotaryPairing rotary_pairing = RotaryPairing::Adjacent;
  double rotary_base = 10000;
  std::int64_t rotary_width = 0;  ///< 0: all of a head.
  double rotary_stretch = 1;      ///< It and the next three are Llama 3's scaled positions.
  std::int64_t rotary_context = 8192;
  double rotary_few_turns = 1;
  double rotary_many_turns = 4;
  Norm norm = Norm::Layer;
  double norm_epsilon = 1e-5;
  Mlp mlp = Mlp::Gelu;
  AttentionForm attention = AttentionForm::Fused;
  bool scaled = true;
  bool qk_norm = false;
  bool qk_gain = false;
  bool bias = false;
  bool qkv_bias = false;
  bool tied = true;
  double dropout = 0;
  double init_std = 0.02;
  double embedding_std = 0.02;
  bool zero_init = false;

  /// Throws c10::Error, naming the field, unless these describe a model that can be built.
  void check() const;

  /// Counted without building the model, and so in a type that cannot overflow.
  double parameter_count() const;
  /// About how many bytes the modules take, with what a backward pass keeps for so many tokens.
  double working_bytes(double input_tokens, double target_tokens) const;

  bool operator==(const TransformerOptions&) const = default;

  std::int64_t key_value_heads() const { return kv_heads > 0 ? kv_heads : heads; }
  std::int64_t width_of_a_head() const { return head_width > 0 ? head_width : width / heads; }
  std::int64_t hidden_width() const { return mlp_width > 0 ? mlp_width : 4 * width; }
  /// The layers' options for the `rotary_` fields.
  RotaryOptions rotary() const;
  /// How many logits it gives for each target.
  std::int64_t logit_count() const {
    return head == Head::NextToken ? vocab_size : answer_vocab_size;
  }
  /// A decoder's layers have two each.
  std::int64_t attention_modules() const { return head == Head::Decoder ? 3 * layers : layers; }
};

}  // namespace headwise
