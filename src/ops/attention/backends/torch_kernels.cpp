#include "ops/attention/backends/torch_kernels.h"

#include <ATen/ATen.h>

#include "ops/attention/heads.h"
#include "ops/attention/passes.h"

namespace headwise::ops {
namespace {

std::optional<at::Tensor> bias_of(const Call& call) {
  return call.bias.defined() ? std::optional(call.bias) : std::nullopt;
}

Tensors cpu_forward(const Call& call) {
  const auto [out, log_sum_exp] = at::_scaled_dot_product_flash_attention_for_cpu(
      call.q, call.k, call.v, /*dropout_p=*/0, call.hides_ahead(), bias_of(call), call.scale);
  // In 16 bits the kernel's exponential drops a NaN, so an infinite score would give zeros.
  if (out.element_size() == 2) {
    if (const at::Tensor overflowed = log_sum_exp.isposinf(); overflowed.any().item<bool>()) {
      out.masked_fill_(overflowed.unsqueeze(3), std::numeric_limits<double>::quiet_NaN());
    }
  }
  return {out, log_sum_exp};
}

Trainables cpu_backward(const Call& call, const Tensors& results, const at::Tensor& grad_out,
                        const Wanted& /*wanted*/) {
  const auto [q, k, v] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      with_kernel_rows(grad_out), call.q, call.k, call.v, results[0], results[1], /*dropout_p=*/0,
      call.hides_ahead(), bias_of(call), call.scale);
  return {q, k, v};
}

Tensors efficient_forward(const Call& call) {
  const auto [out, log_sum_exp, seed, offset] = at::_scaled_dot_product_efficient_attention(
      call.q, call.k, call.v, bias_of(call), /*compute_log_sumexp=*/true, call.dropout,
      call.hides_ahead(), call.scale);
  return {out, log_sum_exp, seed, offset};
}

Trainables efficient_backward(const Call& call, const Tensors& results, const at::Tensor& grad_out,
                              const Wanted& wanted) {
  const auto [q, k, v, bias] = at::_scaled_dot_product_efficient_attention_backward(
      with_kernel_rows(grad_out), call.q, call.k, call.v, call.bias, results[0], results[1],
      results[2], results[3], call.dropout, {true, true, true, wanted[kBias]}, call.hides_ahead(),
      call.scale);
  return {q, k, v, bias};
}

/// LibTorch keeps a cuDNN plan under a key that lacks the output gradient's strides, and reads
/// every later gradient with the first one's. So ours always have the output's strides, and a
/// dropout rate of minus zero keeps our plans apart from those of other callers.
constexpr double kNoDropoutUnderOurOwnKey = -0.0;

Tensors cudnn_forward(const Call& call) {
  const auto results = at::_scaled_dot_product_cudnn_attention(
      call.q, call.k, call.v, /*attn_bias=*/{}, /*compute_log_sumexp=*/true,
      kNoDropoutUnderOurOwnKey, call.hides_ahead(), /*return_debug_mask=*/false, call.scale);
  return {std::get<0>(results), std::get<1>(results), std::get<6>(results), std::get<7>(results)};
}

Trainables cudnn_backward(const Call& call, const Tensors& results, const at::Tensor& grad_out,
                          const Wanted& /*wanted*/) {
  const at::Tensor& out = results[0];
  const bool fits = grad_out.strides() == out.strides() && has_kernel_rows(grad_out);
  const auto [q, k, v] = at::_scaled_dot_product_cudnn_attention_backward(
      fits ? grad_out : out.new_empty_strided(out.sizes(), out.strides()).copy_(grad_out), call.q,
      call.k, call.v, out, results[1], results[2], results[3], /*attn_bias=*/{}, /*cum_seq_q=*/{},
      /*cum_seq_k=*/{}, call.queries(), call.keys(), kNoDropoutUnderOurOwnKey, call.hides_ahead(),
      call.scale);
  return {q, k, v};
}

/// [B,H,L,D] <-> [B,L,H,D], which FlashAttention takes and gives.
at::Tensor swapped(const at::Tensor& x) { return x.transpose(1, 2); }

/// FlashAttention counts a window's sides from the diagonal that ends on the last key.
struct FlashWindow {
  explicit FlashWindow(const Call& call) {
    const std::int64_t shift = call.query_offset - (call.keys() - call.queries());
    left = call.hides_behind() ? call.reach_back - shift : kOpen;
    right = call.hides_ahead() ? call.reach_ahead + shift : kOpen;
  }

  bool is_causal() const { return left == kOpen && right == 0; }

  static constexpr std::int64_t kOpen = -1;
  std::int64_t left;
  std::int64_t right;
};

Tensors flash_attention_forward(const Call& call) {
  const FlashWindow window(call);
  const auto [out, log_sum_exp, random_state, unused, no_debug_mask] = at::_flash_attention_forward(
      swapped(call.q), swapped(call.k), swapped(call.v), /*cum_seq_q=*/{}, /*cum_seq_k=*/{},
      call.queries(), call.keys(), call.dropout, window.is_causal(), /*return_debug_mask=*/false,
      call.scale, window.left, window.right);
  return {swapped(out), log_sum_exp, random_state, unused};
}

Trainables flash_attention_backward(const Call& call, const Tensors& results,
                                    const at::Tensor& grad_out, const Wanted& /*wanted*/) {
  const FlashWindow window(call);
  const auto [q, k, v] = at::_flash_attention_backward(
      with_kernel_rows(swapped(grad_out)), swapped(call.q), swapped(call.k), swapped(call.v),
      swapped(results[0]), results[1], /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, call.queries(),
      call.keys(), call.dropout, window.is_causal(), results[2], results[3], call.scale,
      window.left, window.right);
  return {swapped(q), swapped(k), swapped(v)};
}

Passes passes_of(FusedKernel kernel) {
  switch (kernel) {
    case FusedKernel::Flash:
      return {flash_attention_forward, flash_attention_backward};
    case FusedKernel::Cudnn:
      return {cudnn_forward, cudnn_backward};
    case FusedKernel::Efficient:
      return {efficient_forward, efficient_backward};
    default:
      return {cpu_forward, cpu_backward};
  }
}

}  // namespace

at::Tensor run_fused_kernel(FusedKernel kernel, const Call& call) {
  if (kernel == FusedKernel::Cpu || call.batch() <= kLongestGridSide) {
    return recorded_forward(passes_of(kernel), call)[0];
  }
  std::vector<at::Tensor> outputs;
  for (std::int64_t first = 0; first < call.batch(); first += kLongestGridSide) {
    Trainables sequences = call.trainables();
    for (at::Tensor& x : sequences) {
      x = x.defined() ? x.slice(0, first, first + kLongestGridSide) : x;
    }
    outputs.push_back(run_fused_kernel(kernel, call.with(sequences)));
  }
  return at::cat(outputs);
}

}  // namespace headwise::ops
