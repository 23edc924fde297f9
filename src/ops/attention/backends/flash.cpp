// The flash backend: hands tensors to headwise's own kernel for their device.
#include <ATen/ops/cat.h>

#include "gpu/runtime.h"
#include "kernel/cpu/attention/attention.h"
#include "kernel/cuda/attention.h"
#include "ops/attention/backends/backends.h"
#include "ops/attention/backends/kernel_inputs.h"
#include "ops/attention/backends/torch_plan.h"
#include "ops/attention/heads.h"
#include "ops/attention/lse.h"
#include "ops/cpu.h"

namespace headwise::ops {
namespace {

namespace cuda = kernel::cuda;
using kernel::Normalizer;

at::Tensor lse_of(const Call& call, const at::Tensor& normalizers, float scale_of_maxima = 1) {
  const std::vector<at::Tensor> max_and_sum = normalizers.unbind(3);
  return with_alibi_gap(call, max_and_sum[1].log().add(max_and_sum[0], scale_of_maxima));
}

/// What the kernels' backward passes take of a call's result and of its gradient.
struct BackwardParts {
  BackwardParts(const Call& call, const at::Tensor& result, const at::Tensor& grad_result) {
    const auto [output, lse] = parts_of(call, result);
    const AttentionWithLse grads = parts_of(call, grad_result);
    out = output;
    grad_out = grads.output;
    grad_lse = lse.defined() ? grads.lse.masked_fill(lse.isneginf(), 0).contiguous() : lse;
  }

  at::Tensor out;
  at::Tensor grad_out;
  at::Tensor grad_lse;
};

kernel::Problem cpu_problem(KernelInputs& inputs, const Call& call) {
  kernel::Problem problem = inputs.problem(call);
  problem.dropout.seed = call.dropout > 0 ? call.seed.item<std::int64_t>() : 0;
  return problem;
}

Tensors cpu_kernel_forward(const Call& call) {
  const at::Tensor out = empty_heads_like(call.q, call.result_width(), at::kFloat);
  const at::Tensor normalizers = empty_normalizers(call.q);
  KernelInputs inputs;
  kernel::forward(cpu_problem(inputs, call), {as_output(out), memory_of<Normalizer>(normalizers)},
                  torch_workers());
  if (call.gives_lse()) {
    parts_of(call, out).lse.copy_(lse_of(call, normalizers));
  }
  return {out.to(call.result_type()), normalizers};
}

/// The gradients are float32; autograd casts each to its input's type.
Trainables cpu_kernel_backward(const Call& call, const Tensors& results, const at::Tensor& grad_out,
                               const Wanted& wanted) {
  const auto [q, k, v] = empty_gradients({call.q, call.k, call.v}, at::kFloat, call.is_compiled);
  const BiasGradients terms(call, wanted);
  const BackwardParts parts(call, results[0], grad_out);
  KernelInputs inputs;
  kernel::backward(cpu_problem(inputs, call),
                   {inputs.strided(parts.out), inputs.strided(parts.grad_out),
                    memory_of<Normalizer>(results[1]), memory_of<float>(parts.grad_lse)},
                   {as_output(q), as_output(k), as_output(v), as_output(terms.bias),
                    memory_of<float>(terms.sinks), memory_of<float>(terms.relative_bias)},
                   torch_workers());
  return terms.after(q, k, v);
}

cuda::Rows as_kernel_rows(const at::Tensor& x) { return {x.data_ptr(), strides_of(x)}; }

cuda::Arguments cuda_arguments(KernelInputs& inputs, const Call& call, const Tensors& results) {
  return {inputs.problem(call), memory_of<std::int64_t>(call.seed), as_kernel_rows(results[0]),
          memory_of<Normalizer>(results[1]), gpu::properties(call.q.device()).capability};
}

void run_on_device(at::Device device, decltype(cuda::forward) pass, cuda::Arguments arguments) {
  const kernel::Problem& problem = arguments.problem;
  const at::Tensor range_tiles = problem.key_ranges ? at::empty({cuda::RangeTiles(problem).size()},
                                                                at::device(device).dtype(at::kByte))
                                                    : at::Tensor();
  arguments.range_tiles = memory_of<kernel::Visibility>(range_tiles);
  run_on(device, pass, arguments);
}

/// The kernel reads a row in whole chunks, so narrower ones are padded with zeros and cut again.
at::Tensor in_chunks(const at::Tensor& x) {
  return padded_to(kernel::round_up(x.size(3), cuda::kChunk), x);
}

Call in_chunks(const Call& call) {
  return call.with({in_chunks(call.q), in_chunks(call.k), in_chunks(call.v), call.bias, call.sinks,
                    call.relative_bias});
}

at::Tensor as_wide_as(const at::Tensor& input, const at::Tensor& x) {
  return x.size(3) == input.size(3) ? x : x.narrow(3, 0, input.size(3));
}

Tensors cuda_kernel_forward(const Call& given) {
  const Call call = in_chunks(given);
  const Tensors results{empty_heads_like(call.q, call.v.size(3), call.q.scalar_type()),
                        empty_normalizers(call.q)};
  KernelInputs inputs;
  const cuda::Arguments arguments = cuda_arguments(inputs, call, results);
  run_on_device(call.q.device(), cuda::forward, arguments);
  const at::Tensor out = as_wide_as(given.v, results[0]);
  if (!call.gives_lse()) {
    return {out, results[1]};
  }
  const at::Tensor lse = lse_of(call, results[1], cuda::scale_of_maxima(arguments.problem));
  return {at::cat({out, lse.unsqueeze(3)}, 3), results[1]};
}

Trainables cuda_kernel_backward(const Call& given, const Tensors& saved, const at::Tensor& grad_out,
                                const Wanted& wanted) {
  const Call call = in_chunks(given);
  const BackwardParts parts(call, saved[0], grad_out);
  const Tensors results{in_chunks(parts.out.to(call.q.scalar_type())), saved[1]};
  const auto [q, k, v] =
      empty_gradients({call.q, call.k, call.v}, call.q.scalar_type(), call.is_compiled);
  const BiasGradients terms(call, wanted);
  const at::Tensor scratch = results[1].new_empty(
      {call.batch(), call.heads(), call.queries(), sizeof(cuda::QueryTerms) / sizeof(float)});
  KernelInputs inputs;
  cuda::Arguments arguments = cuda_arguments(inputs, call, results);
  arguments.grad_out = inputs.strided(in_chunks(parts.grad_out.to(call.q.scalar_type())));
  arguments.grad_lse = memory_of<float>(parts.grad_lse);
  arguments.grad_q = as_kernel_rows(q);
  arguments.grad_k = as_kernel_rows(k);
  arguments.grad_v = as_kernel_rows(v);
  arguments.grad_bias = as_output(terms.bias);
  arguments.grad_sinks = memory_of<float>(terms.sinks);
  arguments.grad_relative_bias = memory_of<float>(terms.relative_bias);
  arguments.scratch = memory_of<cuda::QueryTerms>(scratch);
  run_on_device(call.q.device(), cuda::backward, arguments);
  return terms.after(as_wide_as(given.q, q), as_wide_as(given.k, k), as_wide_as(given.v, v));
}

Refusal why_cuda_kernel_declines(const Call& call, bool named) {
  if (Refusal refusal = why_flash_cannot_run_on(call.q.device())) {
    return refusal;
  }
  if (call.q.element_size() != 2) {
    return c10::str("takes bfloat16 or float16 on a GPU, but q is ", call.q.scalar_type());
  }
  for (const auto& [name, x] : {std::pair{"D", call.k}, {"Dv", call.v}}) {
    if (x.defined() && x.size(3) > cuda::kWidestHead) {
      return c10::str("takes widths of up to ", cuda::kWidestHead, " on a GPU, but ", name, " is ",
                      x.size(3));
    }
  }
  if (std::max(call.queries(), call.keys()) > cuda::kMostTokens) {
    return "takes up to 2^30 queries and keys on a GPU";
  }
  return why_profile_declines(call, named);
}

}  // namespace

Refusal why_flash_cannot_run_on(at::Device gpu) {
  const int capability = gpu::properties(gpu).capability;
  if (capability < cuda::kLeastCapability) {
    return c10::str("needs a GPU of compute capability 8.0 or later, but ", gpu, " has ",
                    capability / 10, ".", capability % 10);
  }
  return cuda::is_built() ? Refusal() : "needs a build with HEADWISE_CUDA_KERNEL to run on a GPU";
}

Refusal why_flash_declines(const Call& call, bool named) {
  if (!call.features.are_within(kernel::kKernelFeatures)) {
    return "does not take all the options of this call";
  }
  if (call.q.scalar_type() == at::kDouble) {
    return "sums in float32, so it does not take float64";
  }
  if (call.q.is_cuda()) {
    return why_cuda_kernel_declines(call, named);
  }
  if (!call.q.is_cpu()) {
    return c10::str("runs on the CPU and on CUDA, but q is on ", call.q.device());
  }
  if (!named && suits_amx(call) && has_amx()) {
    return "is slower on this call than LibTorch with AMX, so it runs only when named";
  }
  return std::nullopt;
}

Passes flash_passes(const Call& call) {
  return {.forward = call.q.is_cpu() ? cpu_kernel_forward : cuda_kernel_forward,
          .backward = call.q.is_cpu() ? cpu_kernel_backward : cuda_kernel_backward,
          .broadcasts_bias = true};
}

at::Tensor flash_attention(const Call& call) {
  return recorded_forward(flash_passes(call), call)[0];
}

}  // namespace headwise::ops
