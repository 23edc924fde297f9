// Chooses each layer's kernel for a type and a width, and launches it.
#include "kernel/cuda/layers/activation.h"
#include "kernel/cuda/layers/layers.h"
#include "kernel/cuda/layers/norm.h"
#include "kernel/cuda/layers/queries_and_keys.h"

namespace headwise::kernel::cuda {
namespace {

template <class InBFloat16, class InFloat16, class Arguments>
void launch_by_type(const Arguments& pass, void* stream) {
  const auto blocks = static_cast<std::uint32_t>(pass.blocks());
  pass.type == Element::BFloat16 ? launch<InBFloat16>(blocks, stream, pass)
                                 : launch<InFloat16>(blocks, stream, pass);
}

/// With few enough parts for each lane that they just hold a row.
template <template <Element, int> class Kernel, int kParts = 1, class Arguments>
void launch_by_width(const Arguments& pass, void* stream) {
  constexpr int kWidth = Kernel<Element::Float16, kParts>::kWidest;
  if constexpr (kWidth < ResidualNorm::kWidest) {
    if (pass.width > kWidth) {
      return launch_by_width<Kernel, kParts + (kParts < 4 ? 1 : 2)>(pass, stream);
    }
  }
  launch_by_type<Kernel<Element::BFloat16, kParts>, Kernel<Element::Float16, kParts>>(pass, stream);
}

template <template <Element> class Kernel, class Arguments>
void launch_for_any_width(const Arguments& pass, void* stream) {
  launch_by_type<Kernel<Element::BFloat16>, Kernel<Element::Float16>>(pass, stream);
}

}  // namespace

bool layers_are_built() { return true; }

void run(const NormForward& pass, void* stream) { launch_by_width<NormKernel>(pass, stream); }

void run(const NormBackward& pass, void* stream) {
  launch_by_width<NormGradientKernel>(pass, stream);
}

void run(const Activation& pass, void* stream) {
  launch_for_any_width<ActivationKernel>(pass, stream);
}

void run(const QueriesAndKeys& pass, void* stream) {
  launch_for_any_width<QueriesAndKeysKernel>(pass, stream);
}

}  // namespace headwise::kernel::cuda
