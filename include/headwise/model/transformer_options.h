#pragma once

#include <cstdint>

#include "headwise/nn/layer_choices.h"
#include "headwise/ops/rotary.h"

namespace headwise {

enum class Positions : std::uint8_t { Learned, Sinusoidal, Rotary, Alibi };
enum class Mlp : std::uint8_t { Gelu, SquaredRelu, SwiGlu, None, GeluTanh };

/// The `model` part of a recipe; docs/recipes.md describes each field.
struct TransformerOptions {
  std::int64_t vocab_size = 0;  ///< Comes from the data.
  std::int64_t context = 64;
  std::int64_t layers = 4;
  std::int64_t heads = 4;
  std::int64_t kv_heads = 0;  ///< 0: as many as `heads`.
  std::int64_t width = 128;
  std::int64_t mlp_width = 0;  ///< 0: four times `width`.
  std::int64_t window = 0;     ///< 0: none.
  bool causal = true;
  Positions positions = Positions::Learned;
  RotaryPairing rotary_pairing = RotaryPairing::Adjacent;
  double rotary_base = 10000;
  Norm norm = Norm::Layer;
  double norm_epsilon = 1e-5;
  Mlp mlp = Mlp::Gelu;
  AttentionForm attention = AttentionForm::Fused;
  bool scaled = true;
  bool qk_norm = false;
  bool bias = false;
  bool tied = true;
  double dropout = 0;
  double init_std = 0.02;
  double embedding_std = 0.02;
  bool zero_init = false;
  std::int64_t head_width = 0;  ///< 0: `width / heads`.

  /// Throws c10::Error, naming the field, unless these describe a model that can be built.
  void check() const;

  /// Counted without building the model, and so in a type that cannot overflow.
  double parameter_count() const;
  /// About how many floats the backward pass keeps for each token.
  double activations_per_token() const;
  /// About what training takes beside the numbers themselves: modules, tensors and their graph.
  double bytes_of_modules() const;

  bool operator==(const TransformerOptions&) const = default;

  std::int64_t key_value_heads() const { return kv_heads > 0 ? kv_heads : heads; }
  std::int64_t width_of_a_head() const { return head_width > 0 ? head_width : width / heads; }
  std::int64_t hidden_width() const { return mlp_width > 0 ? mlp_width : 4 * width; }
};

}  // namespace headwise
