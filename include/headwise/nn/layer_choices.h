// The kinds of part that a transformer layer is made of.
#pragma once

#include <cstdint>

namespace headwise {

enum class AttentionForm : std::uint8_t { Fused, PerHead };
enum class Norm : std::uint8_t { Layer, Rms };

enum class Activation : std::uint8_t {
  Relu,
  Gelu,
  GeluTanh,  ///< GPT-2's approximation of GELU.
  SquaredRelu,
  SwiGlu,     ///< silu(a) * b, for the halves a and b of a projection of twice the hidden width.
  GeGlu,      ///< gelu(a) * b.
  GeGluTanh,  ///< The same with `GeluTanh`, as in T5 v1.1 and Gemma.
};

}  // namespace headwise
