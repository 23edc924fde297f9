// The backends, in the order in which `Backend::Auto` tries them.
#pragma once

#include "ops/attention/passes.h"
#include "ops/attention/reference.h"

namespace headwise::ops {

/// Completes the sentence "the ... backend ...", or is empty if the backend takes the call.
using Refusal = std::optional<std::string>;

struct BackendEntry {
  Backend backend;
  std::string_view name;
  /// `named` is false where `Auto` asks, so that a backend can leave a call to a better one.
  Refusal (*why_declines)(const Call& call, bool named);
  at::Tensor (*run)(const Call& call);
  /// Only for a backend whose forward pass saves nothing but the output and the normalizers.
  Passes (*passes)(const Call& call) = nullptr;
};

Refusal why_flash_declines(const Call& call, bool named);
/// For a call that the CUDA kernel could take.
Refusal why_profile_declines(const Call& call, bool named);
Refusal why_flash_cannot_run_on(at::Device gpu);
at::Tensor flash_attention(const Call& call);
Passes flash_passes(const Call& call);

Refusal why_torch_declines(const Call& call, bool named);
at::Tensor torch_attention(const Call& call);

inline constexpr std::array kBackends{
    BackendEntry{Backend::Flash, "flash", why_flash_declines, flash_attention, flash_passes},
    BackendEntry{Backend::Torch, "torch", why_torch_declines, torch_attention},
    BackendEntry{Backend::Reference, "reference", [](const Call&, bool) { return Refusal(); },
                 reference_attention},
};

const BackendEntry& entry_of(Backend backend);

/// Throws if `asked` is not `Auto` and declines.
BackendChoice choose(const Call& call, Backend asked);

/// The chosen backend, or the reference for what no kernel gives: empty results, and the weights.
const BackendEntry& entry_to_run(const Call& call, Backend asked);

}  // namespace headwise::ops
