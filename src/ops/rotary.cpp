#include "headwise/ops/rotary.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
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
  TORCH_CHECK(!positions.requires_grad(),
              "headwise::rotary: positions are constants, but these require a gradient");
  TORCH_CHECK(options.base() > 0 && std::isfinite(options.base()),
              "headwise::rotary: base must be positive and finite, but is ", options.base());
}

/// A pair (a, b) is the complex number a + bi, and one multiplication turns it. The backward
/// pass is written out because LibTorch's refuses a gradient that starts at an odd offset.
struct TurnAdjacent : torch::autograd::Function<TurnAdjacent> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& turns) {
    context->saved_data["turns"] = turns;
    at::Tensor pairs = x.unflatten(-1, {x.size(-1) / 2, 2});
    const auto is_even = [](std::int64_t n) { return n % 2 == 0; };
    if (pairs.stride(-1) != 1 || !is_even(pairs.storage_offset()) ||
        !std::all_of(pairs.strides().begin(), pairs.strides().end() - 1, is_even)) {
      pairs = pairs.clone(at::MemoryFormat::Contiguous);
    }
    return at::view_as_real(at::view_as_complex(pairs) * turns).flatten(-2).detach();
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& grads) {
    return {apply(grads[0], context->saved_data["turns"].toTensor().conj_physical()), {}};
  }
};

at::Tensor turn_halves(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  const std::vector<at::Tensor> half = x.tensor_split(2, -1);
  return at::cat({half[0] * cos - half[1] * sin, half[1] * cos + half[0] * sin}, -1);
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

  const bool adjacent = options.pairing() == RotaryPairing::Adjacent;
  return (adjacent ? TurnAdjacent::apply(x.to(type), at::complex(cos, sin))
                   : turn_halves(x, cos, sin))
      .to(x.scalar_type());
}

}  // namespace headwise
