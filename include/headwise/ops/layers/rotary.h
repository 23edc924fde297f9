// Rotary positions: each pair of features is rotated by an angle that grows with the token's
// position, so that a query's dot product with a key depends on the distance between them.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace headwise {

enum class RotaryPairing : std::uint8_t {
  Adjacent,     ///< Features 2i and 2i + 1, as in RoFormer and GPT-J.
  SplitHalves,  ///< Features i and i + D/2, as in GPT-NeoX and Hugging Face's Llama.
};

struct RotaryOptions {
  TORCH_ARG(RotaryPairing, pairing) = RotaryPairing::Adjacent;
  /// Pair `i` rotates by `position * base^(-2i / width)`.
  TORCH_ARG(double, base) = 10000;
  /// Only the first `width` features turn, and are paired among themselves. The default is all.
  TORCH_ARG(std::optional<std::int64_t>, width);
  /// Each pair's angle for one position, in place of those that `base` gives. Only that many pairs
  /// turn.
  TORCH_ARG(std::vector<double>, frequencies);

 public:
  bool operator==(const RotaryOptions&) const = default;
};

/// Rotates `x`, which is [B,H,L,D], [B,L,D] or [L,D], by `positions`, which is [L] or [B,L].
/// The angles are computed in float64 whatever the type of `x`. Throws if an odd number of
/// features would turn.
at::Tensor rotary(const at::Tensor& x, const at::Tensor& positions,
                  const RotaryOptions& options = {});

}  // namespace headwise
