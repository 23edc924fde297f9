// The one entrance: check the arguments, choose a backend, call it.
#include "headwise/ops/attention.h"

#include <ATen/ops/empty.h>

#include <array>

#include "ops/attention/backends/flash.h"
#include "ops/attention/backends/reference.h"
#include "ops/attention/backends/torch_backend.h"
#include "ops/attention/call.h"
#include "ops/autocast.h"

namespace headwise {
namespace {

constexpr std::array<std::string_view, 4> kBackendNames{"auto", "reference", "flash", "torch"};

ops::Call prepare(const char* function, const at::Tensor& q, const at::Tensor& k,
                  const at::Tensor& v, const AttentionOptions& options) {
  return ops::checked_call(function, ops::autocast_input(q), ops::autocast_input(k),
                           ops::autocast_input(v), options);
}

BackendChoice choose(const ops::Call& call, Backend asked) {
  const std::optional<std::string> against_flash = ops::why_flash_declines(call);
  if (asked != Backend::Auto) {
    TORCH_CHECK(asked != Backend::Flash || !against_flash,
                "headwise::attention: the flash backend ", against_flash.value_or(""));
    return {asked, {}};
  }
  if (!against_flash) {
    return {Backend::Flash, {}};
  }
  if (call.q.scalar_type() != at::kDouble) {
    return {Backend::Torch, {{Backend::Flash, *against_flash}}};
  }
  return {Backend::Reference,
          {{Backend::Flash, *against_flash},
           {Backend::Torch, "has no fused float64 kernel on a GPU, so it runs only when named"}}};
}

at::Tensor run(const ops::Call& call, Backend backend) {
  const bool empty = call.q.numel() == 0 || call.k.numel() == 0;  // no kernel takes these
  if (backend == Backend::Reference || empty) {
    return ops::reference_attention(call);
  }
  return backend == Backend::Flash ? ops::flash_attention(call) : ops::torch_attention(call);
}

/// A [B,H,L,*] result with as many dimensions as the caller's `q`.
at::Tensor shaped_like(const at::Tensor& q, const at::Tensor& result) {
  if (q.dim() == 4) {
    return result;
  }
  return q.dim() == 3 ? result.squeeze(1) : result.squeeze({0, 1});
}

}  // namespace

std::string_view backend_name(Backend backend) {
  return kBackendNames.at(static_cast<std::size_t>(backend));
}

Backend parse_backend(std::string_view name) {
  const auto* found = std::find(kBackendNames.begin(), kBackendNames.end(), name);
  TORCH_CHECK(found != kBackendNames.end(),
              "headwise: backend must be auto, reference, flash or torch, but is '", name, "'");
  return static_cast<Backend>(found - kBackendNames.begin());
}

at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                     const AttentionOptions& options) {
  TORCH_CHECK(v.defined(), "headwise::attention: v must be a defined tensor");
  ops::Call call = prepare("attention", q, k, v, options);
  const Backend backend = choose(call, options.backend()).backend;
  if (call.dropout > 0) {
    call.seed = at::empty({}, q.options().dtype(at::kLong)).random_();
  }
  const ops::AutocastScope types_are_settled(q.device().type(), std::nullopt);
  return shaped_like(q, run(call, backend));
}

at::Tensor attention_weights(const at::Tensor& q, const at::Tensor& k,
                             const AttentionOptions& options) {
  const ops::Call call = prepare("attention_weights", q, k, {}, options);
  choose(call, options.backend());  // refuses what `attention` would refuse
  const ops::AutocastScope types_are_settled(q.device().type(), std::nullopt);
  return shaped_like(q, ops::reference_weights(call).to(call.q.scalar_type()));
}

BackendChoice choose_backend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const AttentionOptions& options) {
  return choose(prepare("choose_backend", q, k, v, options), options.backend());
}

}  // namespace headwise
