// The torch backend: the whole contract, lowered onto LibTorch's fused kernels.
#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include "ops/attention/backends/backends.h"
#include "ops/attention/backends/torch_kernels.h"
#include "ops/attention/heads.h"
#include "ops/attention/options_as_tensors.h"

namespace headwise::ops {
namespace {

/// The elements that the rows of a GPU kernel's mask are a multiple of.
constexpr std::int64_t kMaskAlignment = 16;

Call without_band(Call call) {
  call.reach_back = call.reach_ahead = kUnlimited;
  return call;
}

struct KernelMask {
  at::Tensor additive;  // broadcasts to [B,H,L,S or more]
  at::Tensor blind;     // true for a query that sees no key, or undefined if there can be none
};

/// For `key_mask` or `segments`, beside the kernel's causal flag.
KernelMask mask_of_tokens(const Call& call) {
  const at::Tensor hidden = hidden_keys(without_band(call));  // [B,1,1 or L,S]
  const at::Tensor additive =
      at::zeros({call.batch(), 1, hidden.size(2), kernel::round_up(call.keys(), kMaskAlignment)},
                call.q.options());
  additive.narrow(3, 0, call.keys()).masked_fill_(hidden, kMinusInfinity);
  if (!call.key_mask.defined()) {
    return {additive};  // a token is in its own segment
  }
  const at::Tensor seen = call.hides_ahead() ? call.key_mask.cumsum(1) : call.key_mask.sum(1, true);
  return {additive, (seen == 0).view({call.batch(), 1, -1, 1})};
}

/// Each row is shifted so that its largest entry is 0. That leaves the softmax as it is, but
/// keeps a huge bias from swamping the kernel's log-sum-exp or overflowing a 16-bit mask.
/// A row that sees nothing has no largest entry, so it sees everything and is zeroed later.
KernelMask mask_of_everything(const Call& call) {
  at::Tensor mask = total_bias(call);
  if (!mask.defined()) {
    mask = at::zeros({1, 1, 1, 1}, call.q.options().dtype(call.sum_type()));
  }
  if (const at::Tensor hidden = hidden_keys(call); hidden.defined()) {
    mask = mask.masked_fill(hidden, kMinusInfinity);
  }
  const at::Tensor largest = mask.detach().amax(-1, /*keepdim=*/true);
  const at::Tensor blind = largest.isneginf();
  mask = (mask - largest).masked_fill(blind, 0);

  const bool gpu = call.q.is_cuda();
  mask = (gpu ? mask.to(call.q.scalar_type()) : mask).expand({-1, -1, -1, call.keys()});
  return {padded_to(kernel::round_up(call.keys(), gpu ? kMaskAlignment : 1), mask), blind};
}

/// A kernel may hide keys with -inf before it scales, which needs a positive float32 scale.
Call with_positive_scale(Call call) {
  constexpr double kSmallest = std::numeric_limits<float>::min();
  if (call.scale < kSmallest) {
    const double factor = call.scale > -kSmallest ? call.scale : -1;
    call.q = call.q * factor;
    call.scale = factor == -1 ? -call.scale : 1;
  }
  return call;
}

/// The same attention in the form that the plan's kernel takes. It has no seed: dropout is the
/// kernel's own.
Call lowered(const Call& call, const Plan& plan, const KernelMask& mask) {
  const auto keys_or_values = [&](const at::Tensor& x, std::int64_t width) {
    const at::Tensor real = without_padding(call, x);
    const bool takes_groups = plan.kernel != FusedKernel::Efficient;
    return padded_to(width, takes_groups ? real : repeat_kv_heads(call, real));
  };
  Call plain{static_cast<const Settings&>(call),
             {padded_to(plan.key_width, call.q), keys_or_values(call.k, plan.key_width),
              keys_or_values(call.v, plan.value_width)}};
  plain.features = {Feature::Dropout};
  plain.dropout = plan.dropout;
  if (mask.additive.defined()) {
    plain.features.add(Feature::Bias);
    plain.bias = mask.additive.narrow(3, 0, call.keys())
                     .expand({call.batch(), call.heads(), call.queries(), call.keys()});
  }
  return plan.masked == Masked::Everything ? without_band(plain) : plain;
}

at::Tensor run_whole(const Call& call, const Plan& plan) {
  if (plan.kernel == FusedKernel::None) {
    return reference_attention(call);
  }
  KernelMask mask;
  if (plan.masked != Masked::Nothing) {
    mask = plan.masked == Masked::Tokens ? mask_of_tokens(call) : mask_of_everything(call);
  }
  at::Tensor out = run_fused_kernel(plan.kernel, lowered(with_positive_scale(call), plan, mask));
  if (plan.value_width != call.v.size(3)) {
    out = out.narrow(3, 0, call.v.size(3));
  }
  return mask.blind.defined() ? out.masked_fill(mask.blind, 0) : out;
}

/// Runs `attend` on `block_queries` queries at a time, over just the keys that they can see.
/// The backward pass computes each block again, so memory is linear in the length.
at::Tensor attention_in_blocks(const Call& call, std::int64_t block_queries,
                               const std::function<at::Tensor(const Call&)>& attend) {
  const std::vector<Block> blocks = blocks_of(call, block_queries);

  const auto forward = [=](const Call& whole) {
    const at::Tensor out =
        at::zeros({whole.batch(), whole.heads(), whole.queries(), fixed(whole.result_width())},
                  whole.q.options().dtype(whole.result_type()));
    for (const auto& [queries, keys] : blocks) {
      rows_of(out, queries).copy_(attend(whole.block(queries, keys)));
    }
    return std::vector{out};
  };

  const auto backward = [=](const Call& whole, const std::vector<at::Tensor>& /*results*/,
                            const at::Tensor& grad_out, const Wanted& wanted) {
    Trainables sums = whole.trainables();
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sums[i] = wanted[i] ? at::zeros(sums[i].sizes(), whole.q.options().dtype(whole.sum_type()))
                          : at::Tensor();
    }
    for (const auto& [queries, keys] : blocks) {
      const Trainables grads =
          differentiate(attend, whole.block(queries, keys), rows_of(grad_out, queries), wanted);
      const Trainables targets = whole.with(sums).block(queries, keys).trainables();
      for (std::size_t i = 0; i < sums.size(); ++i) {
        if (wanted[i]) {
          targets[i].add_(grads[i]);
        }
      }
    }
    return sums;
  };

  return recorded_forward({.forward = forward, .backward = backward, .broadcasts_bias = true},
                          call)[0];
}

}  // namespace

Refusal why_torch_declines(const Call& call, bool named) {
  if (!named && call.q.scalar_type() == at::kDouble) {
    return "has no fused float64 kernel on a GPU, so it runs only when named";
  }
  return std::nullopt;
}

at::Tensor torch_attention(const Call& call) {
  const Plan plan = make_plan(call);
  if (plan.block_queries == 0) {
    return run_whole(call, plan);
  }
  return attention_in_blocks(call, plan.block_queries,
                             [=](const Call& block) { return run_whole(block, plan); });
}

}  // namespace headwise::ops
