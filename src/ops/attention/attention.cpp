// The one entrance: check the arguments, choose a backend, call it.
#include "headwise/ops/attention.h"

#include "ops/attention/backends/backends.h"
#include "ops/attention/lse.h"
#include "ops/autocast.h"
#include "ops/dropout_pattern.h"

namespace headwise {
namespace {

ops::Call prepare(const char* function, const at::Tensor& q, const at::Tensor& k,
                  const at::Tensor& v, const AttentionOptions& options) {
  return ops::checked_call(function, ops::autocast_input(q), ops::autocast_input(k),
                           ops::autocast_input(v), options);
}

}  // namespace

std::string_view backend_name(Backend backend) {
  return backend == Backend::Auto ? "auto" : ops::entry_of(backend).name;
}

Backend parse_backend(std::string_view name) {
  const auto* found = std::ranges::find(ops::kBackends, name, &ops::BackendEntry::name);
  TORCH_CHECK(found != ops::kBackends.end() || name == "auto",
              "headwise: backend must be auto, reference, flash or torch, but is '", name, "'");
  return name == "auto" ? Backend::Auto : found->backend;
}

at::Tensor ops::attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                       const AttentionOptions& options, bool with_lse) {
  TORCH_CHECK(v.defined(), "headwise::attention: v must be a defined tensor");
  ops::Call call = prepare("attention", q, k, v, options);
  if (with_lse) {
    call.features.add(Feature::Lse);
  }
  const ops::BackendEntry& backend = ops::entry_to_run(call, options.backend());
  if (call.dropout > 0) {
    call.seed = ops::draw_seed(q.device());
  }
  const ops::AutocastScope types_are_settled(q.device().type(), std::nullopt);
  return ops::shaped_like(q, backend.run(call));
}

at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                     const AttentionOptions& options) {
  return ops::attend(q, k, v, options, /*with_lse=*/false);
}

at::Tensor attention_weights(const at::Tensor& q, const at::Tensor& k,
                             const AttentionOptions& options) {
  const ops::Call call = prepare("attention_weights", q, k, {}, options);
  const ops::AutocastScope types_are_settled(q.device().type(), std::nullopt);
  return ops::shaped_like(q, ops::entry_to_run(call, options.backend()).run(call));
}

BackendChoice choose_backend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             const AttentionOptions& options) {
  return ops::choose(prepare("choose_backend", q, k, v, options), options.backend());
}

}  // namespace headwise
