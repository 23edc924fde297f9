#include "headwise/ops/rotary.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/stack.h>

#include <cmath>

namespace headwise {
namespace {

void check_rotary(const at::Tensor& x, const at::Tensor& positions, const RotaryOptions& options) {
  TORCH_CHECK(x.defined() && positions.defined(),
              "headwise::rotary: x and positions must be defined tensors");
  TORCH_CHECK(x.is_floating_point(), "headwise::rotary: x must be a float tensor, but is ",
              x.scalar_type());
  TORCH_CHECK(x.dim() >= 2 && x.dim() <= 4 && x.size(-1) % 2 == 0,
              "headwise::rotary: x must be [B,H,L,D], [B,L,D] or [L,D] with an even D, but got ",
              x.sizes());
  const bool fits = positions.sizes() == at::IntArrayRef{x.size(-2)} ||
                    (x.dim() > 2 && positions.sizes() == at::IntArrayRef{x.size(0), x.size(-2)});
  TORCH_CHECK(fits, "headwise::rotary: positions must be [L] or [B,L], but got ", positions.sizes(),
              " for x ", x.sizes());
  TORCH_CHECK(positions.device() == x.device(),
              "headwise::rotary: positions must be on x's device, ", x.device(), ", but is on ",
              positions.device());
  TORCH_CHECK(options.base() > 0 && std::isfinite(options.base()),
              "headwise::rotary: base must be positive and finite, but is ", options.base());
}

}  // namespace

at::Tensor rotary(const at::Tensor& x, const at::Tensor& positions, const RotaryOptions& options) {
  check_rotary(x, positions, options);
  const std::int64_t pairs = x.size(-1) / 2;
  const at::Tensor exponents = at::arange(pairs, x.options().dtype(at::kDouble)) / -pairs;
  at::Tensor angles = positions.unsqueeze(-1) * at::pow(options.base(), exponents);  // [.., L, D/2]
  if (positions.dim() == 2 && x.dim() == 4) {
    angles = angles.unsqueeze(1);
  }
  const at::ScalarType type = at::promote_types(x.scalar_type(), at::kFloat);
  const at::Tensor cos = angles.cos().to(type);
  const at::Tensor sin = angles.sin().to(type);

  // (a, b) -> (a cos - b sin, b cos + a sin), as x * cos plus its partner times a signed sin.
  const bool adjacent = options.pairing() == RotaryPairing::Adjacent;
  const std::int64_t side = adjacent ? -1 : -2;
  const auto paired = [&](const at::Tensor& first, const at::Tensor& second) {
    return at::stack({first, second}, side).flatten(-2);
  };
  const at::Tensor partner =
      x.unflatten(-1, {adjacent ? pairs : 2, adjacent ? 2 : pairs}).flip(side).flatten(-2);
  return (x * paired(cos, cos) + partner * paired(-sin, sin)).to(x.scalar_type());
}

}  // namespace headwise
