#include "ops/torch_backend.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>

#include "ops/blocks.h"
#include "ops/gradients.h"
#include "ops/reference.h"
#include "ops/terms.h"

namespace headwise::ops {
namespace {

Band band_of(const Call& call) {
  if (!call.hides_ahead() && !call.hides_behind()) {
    return Band::Nothing;
  }
  const std::int64_t diagonal = call.query_offset + call.reach_ahead;
  if (call.hides_behind() || diagonal < 0 || diagonal != call.keys() - call.queries()) {
    return Band::Other;
  }
  return diagonal == 0 ? Band::Diagonal : Band::BottomRight;
}

Description describe(const Call& call) {
  return {.type = call.q.scalar_type(),
          .queries = call.queries(),
          .keys = call.keys(),
          .key_width = call.k.size(3),
          .value_width = call.v.size(3),
          .grouped = call.heads() != call.kv_heads(),
          .band = band_of(call),
          .key_mask = call.key_mask.defined(),
          .mask_varies_by_query = call.mask.defined() || call.key_segments.defined() ||
                                  call.bias.defined() || call.alibi.defined(),
          .bias_gradient =
              call.bias.defined() && call.bias.requires_grad() && at::GradMode::is_enabled(),
          .softcap_or_sinks = call.softcap != 0 || call.sinks.defined(),
          .dropout = call.dropout > 0};
}

/// `x` at the given width, in rows that are dense, distinct and start on 16 bytes.
at::Tensor fitted(at::Tensor x, std::int64_t width, bool aligned) {
  if (x.size(3) != width) {
    x = at::constant_pad_nd(x, {0, width - x.size(3)});
  }
  const std::int64_t multiple = aligned ? 16 / x.element_size() : 1;
  bool fits = x.stride(3) == 1 && x.storage_offset() % multiple == 0;
  for (std::int64_t dim = 0; dim < 3; ++dim) {
    fits = fits && x.stride(dim) != 0 && x.stride(dim) % multiple == 0;
  }
  return fits ? x : x.clone(at::MemoryFormat::Contiguous);
}

struct KernelMask {
  at::Tensor additive;  // [B,H,L,S]
  at::Tensor blind;     // true for a query that sees no key
};

/// Each row is shifted so that its largest entry is 0. That leaves the softmax as it is, but
/// keeps a huge bias from swamping the kernel's log-sum-exp or overflowing a 16-bit mask.
/// Kernels disagree on a row that sees nothing, so it sees everything and is zeroed later.
KernelMask build_mask(const Call& call, const Plan& plan) {
  at::Tensor mask = total_bias(call);
  if (!mask.defined()) {
    mask = at::zeros({1, 1, 1, 1}, call.q.options().dtype(call.sum_type()));
  }
  if (const at::Tensor hidden = hidden_keys(call); hidden.defined()) {
    mask = mask.masked_fill(hidden, kMinusInfinity);
  }
  const at::Tensor largest = mask.detach().amax(-1, /*keepdim=*/true);
  const at::Tensor blind = largest.isneginf();
  mask = (mask - largest).masked_fill(blind, 0).to(plan.mask_type);

  const std::int64_t keys = call.keys();
  mask = fitted(mask.expand({-1, -1, -1, keys}), kernel::round_up(keys, plan.mask_alignment),
                plan.mask_alignment > 1);
  return {mask.narrow(3, 0, keys).expand({call.batch(), call.heads(), call.queries(), keys}),
          blind};
}

at::Tensor run_whole(const Call& call, const Plan& plan, const TorchDevice& device) {
  if (plan.kernel == FusedKernel::None) {
    return reference_attention(call);
  }
  const bool aligned = device.abilities.cuda;
  const auto keys_or_values = [&](const at::Tensor& x, std::int64_t width) {
    const at::Tensor real = without_padding(call, x);
    return fitted(plan.repeat_kv_heads ? repeat_kv_heads(call, real) : real, width, aligned);
  };
  const KernelMask mask = plan.masked ? build_mask(call, plan) : KernelMask{};
  at::Tensor out = device.run({.kernel = plan.kernel,
                               .q = fitted(call.q, plan.key_width, aligned),
                               .k = keys_or_values(call.k, plan.key_width),
                               .v = keys_or_values(call.v, plan.value_width),
                               .mask = mask.additive,
                               .causal = plan.causal_flag,
                               .dropout = call.dropout,
                               .scale = call.scale});
  if (plan.value_width != call.v.size(3)) {
    out = out.narrow(3, 0, call.v.size(3));
  }
  return plan.masked ? out.masked_fill(mask.blind, 0) : out;
}

}  // namespace

at::Tensor torch_attention(const Call& call, const TorchDevice& device) {
  const Plan plan = make_plan(describe(call), device.abilities);
  if (plan.in_blocks) {
    return attention_in_blocks(call, device.abilities.block_queries,
                               [=](const Call& block) { return run_whole(block, plan, device); });
  }
  const at::Tensor out = run_whole(call, plan, device);
  return plan.kernel == FusedKernel::None ? out : with_higher_derivatives(out, call);
}

}  // namespace headwise::ops
