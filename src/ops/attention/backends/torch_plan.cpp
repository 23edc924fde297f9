// docs/gpu.md lists the limits and faults of LibTorch's kernels that these rules steer around.
#include "ops/attention/backends/torch_plan.h"

#include <ATen/SDPBackend.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/_fused_sdp_choice.h>

#include <algorithm>
#include <cmath>

#include "gpu/runtime.h"
#include "ops/node.h"

namespace headwise::ops {
namespace {

// A block's mask or scores take [B,H,queries,S] at the most. Fewer, larger launches suit a GPU.
constexpr std::int64_t kCpuBlockQueries = 256;
constexpr std::int64_t kGpuBlockQueries = 1024;
/// The elements of the largest [B,1,L,S] mask of `segments` that is built whole.
constexpr std::int64_t kLargestSegmentMask = std::int64_t{1} << 26;
/// FlashAttention goes up to 256, but some GPUs lack its backward pass above 192.
constexpr std::int64_t kWidestFlashHead = 192;
constexpr std::int64_t kWidestCudnnHead = 128;
/// cuDNN plans for each new shape, which only a call of this many multiplications can repay.
constexpr double kLeastCudnnWork = 0x1p30;

/// What LibTorch's kernels take: dropout, and whatever can be put into an additive mask.
constexpr Features kOfFusedKernels{Feature::Mask,          Feature::KeyMask,   Feature::Segments,
                                   Feature::QuerySegments, Feature::KeyRanges, Feature::Bias,
                                   Feature::RelativeBias,  Feature::Alibi,     Feature::Dropout};

bool has_band(const Call& call) { return call.hides_ahead() || call.hides_behind(); }

/// Whether the band is none, or what a causal flag hides whichever corner it starts from.
bool causal_flag_suffices(const Call& call) {
  return !has_band(call) || (!call.hides_behind() && call.queries() == call.keys() &&
                             call.query_offset + call.reach_ahead == 0);
}

/// Whether each query sees the key on the diagonal that ends on the last key.
bool flash_window_suffices(const Call& call) {
  const std::int64_t diagonal = call.keys() - call.queries();
  const bool sees_it = (!call.hides_behind() || call.query_offset - call.reach_back <= diagonal) &&
                       (!call.hides_ahead() || diagonal <= call.query_offset + call.reach_ahead);
  return !has_band(call) || (diagonal >= 0 && sees_it);
}

/// FlashAttention draws one byte for each weight, so its rates are multiples of 1/256.
double in_256ths(double rate) { return std::round(rate * 256) / 256; }

bool flash_takes(const Call& call) {
  const bool rate_is_near = std::abs(in_256ths(call.dropout) - call.dropout) <=
                            0.02 * std::min(call.dropout, 1 - call.dropout);
  return gpu::has_bfloat16(call.q.device()) && call.q.element_size() == 2 &&
         call.k.size(3) == call.v.size(3) && call.k.size(3) <= kWidestFlashHead && rate_is_near &&
         call.features.are_within({Feature::Dropout}) && flash_window_suffices(call);
}

/// For a call that FlashAttention takes. LibTorch knows on which GPUs cuDNN is the faster.
bool cudnn_is_better(const Call& call) {
  const at::Context& switches = at::globalContext();
  // Its backward pass gives half a last tile of keys a score of 0, which overflows beside low ones.
  const bool may_give_nan = call.keys() % 128 == 64 && !call.hides_ahead();
  return !may_give_nan &&
         static_cast<double>(call.q.numel()) * static_cast<double>(call.keys()) >=
             kLeastCudnnWork &&
         call.queries() == call.keys() && causal_flag_suffices(call) && call.dropout == 0 &&
         call.k.size(3) <= kWidestCudnnHead &&
         switches.userEnabledMathSDP() &&  // or the question could throw
         at::_fused_sdp_choice(call.q, call.k, call.v, {}, 0, call.hides_ahead(), std::nullopt,
                               /*enable_gqa=*/call.heads() != call.kv_heads()) ==
             static_cast<std::int64_t>(at::SDPBackend::cudnn_attention);
}

Masked masked_for_efficient_kernel(const Call& call) {
  if (!call.features.are_within({Feature::KeyMask, Feature::Segments, Feature::Dropout}) ||
      !causal_flag_suffices(call)) {
    return Masked::Everything;
  }
  if (!call.key_segments.defined()) {
    return call.key_mask.defined() ? Masked::Tokens : Masked::Nothing;
  }
  const bool fits = call.batch() * call.queries() <= kLargestSegmentMask / call.keys();
  return fits && !call.key_mask.defined() ? Masked::Tokens : Masked::Everything;
}

Plan gpu_plan(const Call& call) {
  const at::ScalarType type = call.q.scalar_type();
  if (type == at::kDouble || (type == at::kBFloat16 && !gpu::has_bfloat16(call.q.device())) ||
      call.heads() > kLongestGridSide) {
    return {};
  }
  const std::int64_t multiple = 16 / call.q.element_size();
  Plan plan{.kernel = FusedKernel::Efficient,
            .dropout = call.dropout,
            .key_width = kernel::round_up(call.k.size(3), multiple),
            .value_width = kernel::round_up(call.v.size(3), multiple)};
  if (flash_takes(call)) {
    plan.kernel = cudnn_is_better(call) ? FusedKernel::Cudnn : FusedKernel::Flash;
    plan.dropout = in_256ths(call.dropout);
  } else {
    plan.masked = masked_for_efficient_kernel(call);
  }
  return plan;
}

Plan cpu_plan(const Call& call) {
  const bool masked = !call.features.are_within({Feature::Dropout}) || !causal_flag_suffices(call);
  // The kernel turns a NaN query into zeros when an unmasked row is shorter than a vector.
  const bool loses_nan = !masked && call.keys() < 16;
  if (call.dropout > 0 || records_gradients({call.bias, call.relative_bias}) || loses_nan) {
    return {};
  }
  const std::int64_t width = std::max(call.k.size(3), call.v.size(3));
  return {.kernel = FusedKernel::Cpu,
          .masked = masked ? Masked::Everything : Masked::Nothing,
          .key_width = width,
          .value_width = width};
}

/// The least sizes at which LibTorch's products with AMX repay its packing and its slower softmax.
struct BreakEven {
  std::int64_t width;
  std::int64_t queries;
  // The elements of one head's keys. headwise skips more of what `causal` hides.
  std::int64_t plain_elements;
  std::int64_t causal_elements;
};

constexpr BreakEven kForward{32, 128, 1 << 13, 1 << 15};
constexpr BreakEven kWithBackward{80, 768, 1 << 16, 1 << 17};

bool is_large_enough(const Call& call) {
  const bool has_backward = records_gradients(call.trainables());
  const BreakEven& least = has_backward ? kWithBackward : kForward;
  const std::int64_t width = call.k.size(3);
  // LibTorch multiplies a lone query by the keys as they are, where headwise first widens them.
  const bool is_lone_query =
      !has_backward && call.queries() == 1 && call.heads() == call.kv_heads();
  return width >= least.width && (call.queries() >= least.queries || is_lone_query) &&
         call.keys() * width >= (call.hides_ahead() ? least.causal_elements : least.plain_elements);
}

}  // namespace

Plan make_plan(const Call& call) {
  const std::int64_t block = call.q.is_cuda() ? kGpuBlockQueries : kCpuBlockQueries;
  const Plan formula{.block_queries = call.queries() > block ? block : 0};
  if (!call.features.are_within(kOfFusedKernels) || !(call.q.is_cuda() || call.q.is_cpu())) {
    return formula;
  }
  Plan plan = call.q.is_cuda() ? gpu_plan(call) : cpu_plan(call);
  const bool varies_by_query =
      !call.features.are_within({Feature::KeyMask, Feature::Dropout}) || has_band(call);
  if (plan.masked == Masked::Everything && varies_by_query) {
    plan.block_queries = formula.block_queries;
  }
  // A kernel's own dropout cannot be repeated for a tangent, or when a pass is computed again.
  const bool unrepeatable =
      call.dropout > 0 && (plan.block_queries > 0 || call.is_compiled ||
                           std::ranges::any_of(call.trainables(), has_tangent));
  return plan.kernel == FusedKernel::None || unrepeatable ? formula : plan;
}

bool suits_amx(const Call& call) {
  // Apart from autograd, the torch backend would compute the forward pass twice.
  if (call.q.scalar_type() != at::kBFloat16 || call.is_compiled || !call.v.defined() ||
      call.v.size(3) != call.k.size(3) || !is_large_enough(call)) {
    return false;
  }
  const Plan plan = make_plan(call);
  return plan.kernel == FusedKernel::Cpu && plan.masked == Masked::Nothing;
}

bool has_amx() { return at::native::cpublas::could_pack(at::kBFloat16); }

}  // namespace headwise::ops
