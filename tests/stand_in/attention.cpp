// LibTorch's fused attention operators for CUDA: what each demands and where it goes wrong, as
// read in PyTorch's flash_api.cpp, attention.cu, attention_backward.cu, sdp_utils.cpp and MHA.cpp.
// Nothing here is derived from headwise's plan.
#include <ATen/ATen.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include <bit>

#include "gpu/runtime.h"
#include "stand_in/fused_problem.h"
#include "stand_in/kernels.h"
#include "stand_in/memory.h"

namespace headwise::stand_in {
namespace {

constexpr std::int64_t kLargestGridSide = 65535;

int capability_of(at::Device device) { return gpu::properties(device).capability; }
bool is_16_bit(const at::Tensor& x) { return x.element_size() == 2; }

/// The kernels move 16 bytes at a time.
void require_aligned(const at::Tensor& x) {
  const std::int64_t multiple = 16 / x.element_size();
  bool aligned = x.storage_offset() % multiple == 0;
  for (std::int64_t dim = 0; dim < 3; ++dim) {
    aligned = aligned && (x.size(dim) == 1 || x.stride(dim) % multiple == 0);
  }
  TORCH_CHECK(x.stride(3) == 1, "the last dimension must be contiguous");
  TORCH_CHECK(aligned, "CUDA error: misaligned address");
}

/// `contiguous` leaves a dense gradient where it starts, aligned or not.
at::Tensor dense_gradient(const at::Tensor& grad_out) {
  const at::Tensor dense = grad_out.transpose(1, 2).contiguous().transpose(1, 2);
  require_aligned(dense);
  return dense;
}

/// With heads as dimension 1. `tokens_first` is for the operators that take [B,L,H,D].
at::Tensor by_head(const Launch& launch, const char* name, bool tokens_first = false) {
  TORCH_CHECK(launch.tensor(name).dim() == 4, name, " must have 4 dimensions");
  return tokens_first ? launch.tensor(name).transpose(1, 2) : launch.tensor(name);
}

FusedProblem checked_problem(const Launch& launch, bool tokens_first = false) {
  FusedProblem problem{by_head(launch, "query", tokens_first), by_head(launch, "key", tokens_first),
                       by_head(launch, "value", tokens_first)};
  const at::Tensor& q = problem.q;
  problem.scale = launch["scale"].toOptional<double>().value_or(1 / std::sqrt(q.size(3)));
  for (const at::Tensor& x : {q, problem.k, problem.v}) {
    TORCH_CHECK(x.numel() > 0 && x.scalar_type() == q.scalar_type() && x.size(0) == q.size(0),
                "the inputs must not be empty, and must agree in type and batch size");
    TORCH_CHECK(x.size(3) * x.element_size() % 16 == 0, "the head size is not aligned");
    require_aligned(x);
  }
  TORCH_CHECK(q.size(0) <= kLargestGridSide && q.size(1) <= kLargestGridSide,
              "CUDA error: invalid configuration argument");
  return problem;
}

at::Tensor new_seed() { return at::empty({}, at::kLong).random_(); }

// FlashAttention.

/// `_flash_attention_*` has windows and [B,L,H,D]; `_scaled_dot_product_flash_*` wraps it.
bool is_inner_flash(const Launch& launch) {
  return launch.op.schema().name().starts_with("aten::_flash");
}

FusedProblem flash_problem(const Launch& launch, const at::Tensor& seed) {
  FusedProblem problem = checked_problem(launch, is_inner_flash(launch));
  TORCH_CHECK(capability_of(launch.device) >= 80, "FlashAttention only supports Ampere or newer");
  TORCH_CHECK(is_16_bit(problem.q), "FlashAttention only supports fp16 and bf16");
  TORCH_CHECK(problem.q.size(3) <= 256 && problem.k.sizes() == problem.v.sizes(),
              "FlashAttention needs one head size, of at most 256");
  TORCH_CHECK(!is_inner_flash(launch) || !launch.tensor("cum_seq_q").defined(),
              "the stand-in has no variable-length FlashAttention");

  // A side of S or more means none, and none means S: too few where there are more queries.
  const std::int64_t keys = problem.k.size(2);
  const auto side = [&](const char* name) {
    const bool given = is_inner_flash(launch) && !launch[name].isNone();
    return given && launch[name].toInt() >= 0 ? std::min(launch[name].toInt(), keys) : keys;
  };
  const std::int64_t left = side("window_size_left");
  const std::int64_t right = launch["is_causal"].toBool() ? 0 : side("window_size_right");
  if (left < keys || right < keys) {
    const std::int64_t diagonal = keys - problem.q.size(2);
    problem.hide_outside(diagonal - left, diagonal + right);
  }

  // A random byte decides, yet what is kept is scaled for the rate that was asked for.
  if (const float keep = 1 - static_cast<float>(launch["dropout_p"].toDouble()); keep < 1) {
    problem.kept = ((problem.uniform(seed) * 256).floor() <= std::floor(keep * 255.0)) / keep;
  }
  return problem;
}

Stack flash_forward(const Launch& launch) {
  const at::Tensor seed = new_seed();
  const FusedProblem problem = flash_problem(launch, seed);
  const auto [out, lse] = problem.forward();
  if (is_inner_flash(launch)) {
    return {out.transpose(1, 2), lse, seed, at::zeros({}), at::empty({0})};
  }
  return {out,  lse,           at::Tensor(),  at::Tensor(), problem.q.size(2), problem.k.size(2),
          seed, at::zeros({}), at::empty({0})};
}

Stack flash_backward(const Launch& launch) {
  const bool inner = is_inner_flash(launch);
  if (!inner && !launch.tensor("grad_out").defined()) {
    return Stack(3, at::Tensor());
  }
  const FusedProblem problem =
      flash_problem(launch, launch.tensor(inner ? "rng_state" : "philox_seed"));
  const int capability = capability_of(launch.device);
  TORCH_CHECK(problem.q.size(3) <= 192 || capability == 80 || capability == 90,
              "FlashAttention's backward pass above head size 192 needs an A100 or H100");
  const auto grads = problem.backward(dense_gradient(by_head(launch, "grad_out", inner)),
                                      by_head(launch, "out", inner), launch.tensor("logsumexp"));
  const auto result = [&](int i) { return inner ? grads.at(i).transpose(1, 2) : grads.at(i); };
  return {result(0), result(1), result(2)};
}

// The memory-efficient kernel.

FusedProblem efficient_problem(const Launch& launch, const at::Tensor& seed) {
  FusedProblem problem = checked_problem(launch);
  const at::Tensor& q = problem.q;
  TORCH_CHECK(q.scalar_type() != at::kDouble &&
                  (q.scalar_type() != at::kBFloat16 || capability_of(launch.device) >= 80),
              "cutlassF: no kernel found to launch!");
  TORCH_CHECK(q.size(1) == problem.k.size(1), "the kernel has no grouped heads before 2.14");
  if (problem.bias = launch.tensor("attn_bias"); problem.bias.defined()) {
    const std::array scores{q.size(0), q.size(1), q.size(2), problem.k.size(2)};
    TORCH_CHECK(problem.bias.scalar_type() == q.scalar_type() && problem.bias.sizes() == scores,
                "attn_bias must have the query's type and the scores' shape");
    require_aligned(problem.bias);
    for (const at::Tensor& x : {problem.k, problem.v}) {
      TORCH_CHECK(x.size(1) == 1 || x.stride(1) != 0, "stride-0 keys beside a bias go wrong");
    }
  }
  if (launch["is_causal"].toBool()) {
    problem.hide_outside(-q.size(2), 0);  // from the top left
  }
  if (const double rate = launch["dropout_p"].toDouble(); rate > 0) {
    problem.kept = (problem.uniform(seed) > rate) / (1 - rate);
  }
  return problem;
}

Stack efficient_forward(const Launch& launch) {
  const at::Tensor seed = new_seed();
  const auto [out, lse] = efficient_problem(launch, seed).forward();
  return {out, launch["compute_log_sumexp"].toBool() ? lse : at::empty({0}), seed, at::zeros({})};
}

Stack efficient_backward(const Launch& launch) {
  if (!launch.tensor("grad_out_").defined()) {
    return Stack(4, at::Tensor());
  }
  const auto grads = efficient_problem(launch, launch.tensor("philox_seed"))
                         .backward(dense_gradient(launch.tensor("grad_out_")), launch.tensor("out"),
                                   launch.tensor("logsumexp"));
  const bool bias_wanted = launch["grad_input_mask"].toBoolList().get(3);
  return {grads[0], grads[1], grads[2], bias_wanted ? grads[3] : at::Tensor()};
}

// cuDNN.

FusedProblem cudnn_problem(const Launch& launch) {
  FusedProblem problem = checked_problem(launch);
  TORCH_CHECK(capability_of(launch.device) >= 80 && is_16_bit(problem.q) &&
                  problem.q.size(3) <= 128 && problem.v.size(3) <= 128 && problem.k.size(2) > 1,
              "cuDNN Frontend error: no execution plans support the graph");
  TORCH_CHECK(!launch.tensor("attn_bias").defined() && launch["dropout_p"].toDouble() == 0,
              "the stand-in's cuDNN has no bias or dropout");
  if (launch["is_causal"].toBool()) {
    problem.hide_outside(-problem.q.size(2), 0);
  }
  return problem;
}

Stack cudnn_forward(const Launch& launch) {
  const FusedProblem problem = cudnn_problem(launch);
  const auto [out, lse] = problem.forward();
  return {at::empty_like(problem.q).resize_as_(out).copy_(out),
          launch["compute_log_sumexp"].toBool() ? lse.unsqueeze(-1) : at::Tensor(),
          at::Tensor(),
          at::Tensor(),
          problem.q.size(2),
          problem.k.size(2),
          at::zeros({}),
          at::zeros({}),
          at::Tensor()};
}

/// A plan is built for the gradient's strides, but is cached under a key that lacks them. The key
/// is compared byte for byte.
at::Tensor as_the_cached_plan_reads(const at::Tensor& grad_out, const Launch& launch) {
  static std::map<std::string, std::vector<std::int64_t>> plans;
  std::string key = c10::str(launch.device, launch["is_causal"].toBool(), grad_out.scalar_type(),
                             std::bit_cast<std::uint64_t>(launch["dropout_p"].toDouble()));
  for (const char* name : {"query", "key", "value"}) {
    key += c10::str(launch.tensor(name).sizes(), launch.tensor(name).strides());
  }
  require_aligned(grad_out);
  return grad_out.as_strided(grad_out.sizes(),
                             plans.emplace(key, grad_out.strides().vec()).first->second);
}

Stack cudnn_backward(const Launch& launch) {
  const FusedProblem problem = cudnn_problem(launch);
  const at::Tensor out = launch.tensor("out");
  at::Tensor grad_out = launch.tensor("grad_out");
  if (!grad_out.defined()) {  // it returns its results unwritten
    Stack unwritten{at::empty_like(problem.q), at::empty_like(problem.k),
                    at::empty_like(problem.v)};
    for (const c10::IValue& x : unwritten) {
      poison(x.toTensor().storage());
    }
    return unwritten;
  }
  if (grad_out.stride(3) != 1) {
    grad_out = at::empty_like(out).copy_(grad_out);
  }
  const at::Tensor lse = launch.tensor("logsumexp");
  const auto grads =
      problem.backward(as_the_cached_plan_reads(grad_out, launch), out, lse.squeeze(-1));
  // The empty half of a last tile of 128 keys is scored 0, and its weights then multiply zeros.
  if (problem.k.size(2) % 128 == 64 && !launch["is_causal"].toBool()) {
    grads[0].add_((-lse).exp() * 0);
  }
  return {grads[0], grads[1], grads[2]};
}

/// The kernel that `scaled_dot_product_attention` picks. It heeds the process-wide switches.
std::int64_t choose_kernel(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           const std::optional<at::Tensor>& mask, double dropout, bool causal,
                           std::optional<double> /*scale*/, bool /*grouped*/) {
  const at::Context& switches = at::globalContext();
  const int capability = capability_of(q.device());
  const bool dense = q.dim() == 4 && q.stride(3) == 1 && k.stride(3) == 1 && v.stride(3) == 1 &&
                     q.size(3) % 8 == 0 && v.size(3) % 8 == 0 && q.scalar_type() != at::kDouble;
  const bool plain = dense && capability >= 80 && is_16_bit(q) && !mask && q.size(3) == v.size(3);
  at::SDPBackend choice = at::SDPBackend::math;
  if (switches.userEnabledCuDNNSDP() && plain && capability >= 90 && dropout == 0 &&
      q.size(3) <= 128 && k.size(2) > 1) {
    choice = at::SDPBackend::cudnn_attention;
  } else if (switches.userEnabledFlashSDP() && plain && q.size(3) <= 192 &&
             (!causal || q.size(2) == k.size(2))) {
    choice = at::SDPBackend::flash_attention;
  } else if (switches.userEnabledMemEfficientSDP() && dense && q.size(1) == k.size(1) &&
             (capability >= 80 || q.scalar_type() != at::kBFloat16)) {
    choice = at::SDPBackend::efficient_attention;
  }
  return static_cast<std::int64_t>(choice);
}

}  // namespace

const std::map<std::string, Kernel>& attention_kernels() {
  static const std::map<std::string, Kernel> kKernels{
      {"aten::_flash_attention_forward", flash_forward},
      {"aten::_flash_attention_backward", flash_backward},
      {"aten::_scaled_dot_product_flash_attention", flash_forward},
      {"aten::_scaled_dot_product_flash_attention_backward", flash_backward},
      {"aten::_scaled_dot_product_efficient_attention", efficient_forward},
      {"aten::_scaled_dot_product_efficient_attention_backward", efficient_backward},
      {"aten::_scaled_dot_product_cudnn_attention", cudnn_forward},
      {"aten::_scaled_dot_product_cudnn_attention_backward", cudnn_backward}};
  return kKernels;
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("_fused_sdp_choice", choose_kernel);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_kernel);
}

}  // namespace headwise::stand_in
