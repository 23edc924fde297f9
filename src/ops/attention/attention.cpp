// The one entrance: check the arguments, choose a backend, call it.
#include "headwise/ops/attention.h"

#include <ATen/ops/empty.h>

#include "ops/attention/backends/backends.h"
#include "ops/autocast.h"

namespace headwise {
namespace {

ops::Call prepare(const char* function, const at::Tensor& q, const at::Tensor& k,
                  const at::Tensor& v, const AttentionOptions& options) {
  return ops::checked_call(function, ops::autocast_input(q), ops::autocast_input(k),
                           ops::autocast_input(v), options);
}

const ops::BackendEntry& entry_of(Backend backend) {
  const auto* found = std::ranges::find(ops::kBackends, backend, &ops::BackendEntry::backend);
  return ops::kBackends.at(found - ops::kBackends.begin());
}

BackendChoice choose(const ops::Call& call, Backend asked) {
  BackendChoice choice{asked};
  if (asked != Backend::Auto) {
    const ops::Refusal refusal = entry_of(asked).why_declines(call, /*named=*/true);
    TORCH_CHECK(!refusal, "headwise::attention: the ", backend_name(asked), " backend ",
                refusal.value_or(""));
    return choice;
  }
  for (const ops::BackendEntry& entry : ops::kBackends) {  // the last declines nothing
    choice.backend = entry.backend;
    const ops::Refusal refusal = entry.why_declines(call, /*named=*/false);
    if (!refusal) {
      break;
    }
    choice.declined.push_back({entry.backend, *refusal});
  }
  return choice;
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
  return backend == Backend::Auto ? "auto" : entry_of(backend).name;
}

Backend parse_backend(std::string_view name) {
  const auto* found = std::ranges::find(ops::kBackends, name, &ops::BackendEntry::name);
  TORCH_CHECK(found != ops::kBackends.end() || name == "auto",
              "headwise: backend must be auto, reference, flash or torch, but is '", name, "'");
  return name == "auto" ? Backend::Auto : found->backend;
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
  const bool empty = call.q.numel() == 0 || call.k.numel() == 0;  // no kernel takes these
  return shaped_like(q, entry_of(empty ? Backend::Reference : backend).run(call));
}

at::Tensor attention_weights(const at::Tensor& q, const at::Tensor& k,
                             const AttentionOptions& options) {
  const ops::Call call = prepare("attention_weights", q, k, {}, options);
  choose(call, options.backend());  // refuses what `attention` would refuse
  const ops::AutocastScope types_are_settled(q.device().type(), std::nullopt);
  return shaped_like(q, ops::formula(call).weights.to(call.q.scalar_type()));
}

BackendChoice choose_backend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const AttentionOptions& options) {
  return choose(prepare("choose_backend", q, k, v, options), options.backend());
}

}  // namespace headwise
