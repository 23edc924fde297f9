#include "ops/torch_device.h"

#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <map>
#include <mutex>

namespace headwise::ops {
namespace {

/// Fewer, larger launches suit a GPU.
constexpr std::int64_t kCudaBlockQueries = 1024;

/// The per-kernel operators, unlike the switches on at::globalContext(), affect no other caller.
at::Tensor run_fused(const FusedCall& call) {
  const auto mask = call.mask.defined() ? std::optional(call.mask) : std::nullopt;
  if (call.kernel == FusedKernel::Flash) {
    return std::get<0>(
        at::_scaled_dot_product_flash_attention(call.q, call.k, call.v, call.dropout, call.causal,
                                                /*return_debug_mask=*/false, call.scale));
  }
  if (call.kernel == FusedKernel::Efficient) {
    return std::get<0>(at::_scaled_dot_product_efficient_attention(
        call.q, call.k, call.v, mask, /*compute_log_sumexp=*/at::GradMode::is_enabled(),
        call.dropout, call.causal, call.scale));
  }
  return at::scaled_dot_product_attention(call.q, call.k, call.v, mask, call.dropout, call.causal,
                                          call.scale,
                                          /*enable_gqa=*/call.q.size(1) != call.k.size(1));
}

/// LibTorch has a fused bfloat16 kernel from Ampere on; asking for one needs no CUDA header.
bool is_ampere(at::Device device) {
  static std::mutex mutex;
  static std::map<at::DeviceIndex, bool> known;
  const std::scoped_lock lock(mutex);
  if (!known.contains(device.index())) {
    const at::Tensor x = at::empty({1, 1, 64, 64}, at::device(device).dtype(at::kBFloat16));
    known[device.index()] =
        at::_fused_sdp_choice(x, x, x) != static_cast<std::int64_t>(at::SDPBackend::math);
  }
  return known[device.index()];
}

}  // namespace

TorchDevice torch_device(at::Device device) {
  if (!device.is_cuda()) {
    return {{}, run_fused};
  }
  return {{.cuda = true, .ampere = is_ampere(device), .block_queries = kCudaBlockQueries},
          run_fused};
}

}  // namespace headwise::ops
