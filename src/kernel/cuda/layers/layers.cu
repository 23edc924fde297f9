// Chooses each layer's kernel for a type and a width, and launches it.
#include "kernel/cuda/layers/activation.h"
#include "kernel/cuda/layers/layers.h"
#include "kernel/cuda/layers/norm.h"
#include "kernel/cuda/layers/queries_and_keys.h"

namespace headwise::kernel::cuda {
namespace {

template <class InBFloat16, class InFloat16, class Arguments>
void launch_by_type(const Arguments& pass, void* stream) {
  const auto blocks = static_cast<std::uint32_t>(divide_up(pass.rows, TokenRows::kInBlock));
  pass.type == Element::BFloat16 ? launch<InBFloat16>(blocks, stream, pass)
                                 : launch<InFloat16>(blocks, stream, pass);
}

/// With the fewest chunks for each lane that hold a row.
template <template <Element, int> class Kernel, int kChunks = 1, class Arguments>
void launch_by_width(const Arguments& pass, void* stream) {
  constexpr int kWidth = kChunks * kLanes * kChunk;
  if constexpr (kWidth < ResidualNorm::kWidest) {
    if (pass.width > kWidth) {
      return launch_by_width<Kernel, 2 * kChunks>(pass, stream);
    }
  }
  launch_by_type<Kernel<Element::BFloat16, kChunks>, Kernel<Element::Float16, kChunks>>(pass,
                                                                                        stream);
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
