// docs/gpu.md lists the limits and faults of LibTorch's kernels that these rules steer around.
#include "ops/torch_plan.h"

#include <algorithm>

#include "kernel/range.h"

namespace headwise::ops {
namespace {

// FlashAttention goes up to 256, but some GPUs lack its backward pass above 192.
constexpr std::int64_t kWidestFlashHead = 192;
constexpr std::int64_t kWidestCudnnHead = 128;

bool is_16_bit(const Description& call) { return c10::elementSize(call.type) == 2; }

bool flash_takes(const Description& call, const Abilities& device) {
  return device.ampere && is_16_bit(call) && call.key_width == call.value_width &&
         call.key_width <= kWidestFlashHead;
}

bool needs_mask(const Description& call, const Abilities& device) {
  const bool has_flag = call.band == Band::Nothing || call.band == Band::Diagonal ||
                        (call.band == Band::BottomRight && flash_takes(call, device));
  return call.key_mask || call.mask_varies_by_query || !has_flag;
}

FusedKernel cpu_kernel(const Description& call, bool masked) {
  // With either of these, LibTorch would quietly build the whole score matrix.
  const bool quadratic = call.dropout || call.bias_gradient;
  // Its kernel turns a NaN query into zeros when an unmasked row is shorter than a vector.
  const bool loses_nan = !masked && call.keys < 16;
  return quadratic || loses_nan ? FusedKernel::None : FusedKernel::Default;
}

FusedKernel cuda_kernel(const Description& call, const Abilities& device, bool masked) {
  if (call.type == c10::kDouble || (call.type == c10::kBFloat16 && !device.ampere)) {
    return FusedKernel::None;
  }
  if (masked || !flash_takes(call, device)) {
    return FusedKernel::Efficient;
  }
  // cuDNN may round the dropout rate, and plans anew for each length of a growing cache.
  const bool cudnn_is_safe =
      !call.dropout && call.queries == call.keys && call.key_width <= kWidestCudnnHead;
  return cudnn_is_safe ? FusedKernel::Default : FusedKernel::Flash;
}

}  // namespace

Plan make_plan(const Description& call, const Abilities& device) {
  const bool is_long = call.queries > device.block_queries;
  const Plan formula{.kernel = FusedKernel::None, .in_blocks = is_long};

  Plan plan;
  plan.masked = needs_mask(call, device);
  plan.kernel =
      device.cuda ? cuda_kernel(call, device, plan.masked) : cpu_kernel(call, plan.masked);
  plan.in_blocks =
      is_long && plan.masked && (call.mask_varies_by_query || call.band != Band::Nothing);
  // A kernel's own dropout could not be repeated when a block is computed again.
  if (plan.kernel == FusedKernel::None || call.softcap_or_sinks ||
      (plan.in_blocks && call.dropout)) {
    return formula;
  }

  plan.causal_flag = !plan.masked && call.band != Band::Nothing;
  if (device.cuda) {
    const std::int64_t multiple = is_16_bit(call) ? 8 : 4;
    plan.key_width = kernel::round_up(call.key_width, multiple);
    plan.value_width = kernel::round_up(call.value_width, multiple);
    plan.mask_type = call.type;
    plan.mask_alignment = 16;
    plan.repeat_kv_heads = call.grouped && plan.kernel == FusedKernel::Efficient;
  } else {
    plan.key_width = plan.value_width = std::max(call.key_width, call.value_width);
    plan.mask_type = c10::promoteTypes(call.type, c10::kFloat);
  }
  return plan;
}

}  // namespace headwise::ops
