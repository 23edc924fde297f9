#include "ops/layers/gpu_layers.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <bit>

#include "gpu/runtime.h"
#include "kernel/cuda/layers/layers.h"
#include "ops/autocast.h"
#include "ops/dropout_pattern.h"
#include "ops/gpu.h"

namespace headwise::ops {
namespace {

namespace cuda = kernel::cuda;
using Bits = std::uint16_t;

bool has_won(GpuLayer layer, at::Device device) {
  const auto profile = why_gpu_layers_cannot_run_on(device) ? nullptr : profile_of(device);
  return profile && profile->fault.empty() &&
         std::ranges::any_of(profile->layers, [&](const LayerRow& row) {
           return row.layer == layer && row.fused_wins();
         });
}

/// Whether a kernel can read `x` in runs of `run` elements, and has won on its GPU.
bool suits(GpuLayer layer, const at::Tensor& x, std::int64_t run) {
  return x.is_cuda() && is_plain(x) && x.dim() > 0 && x.numel() > 0 && x.size(-1) % run == 0 &&
         x.size(-1) <= INT32_MAX / 2 && has_won(layer, x.device());
}

bool has_16_bits(at::ScalarType type) { return type == at::kBFloat16 || type == at::kHalf; }

/// `x` in dense memory that starts on 16 bytes, unseen by autograd; or undefined.
at::Tensor aligned(const at::Tensor& x) {
  const bool is_fit = !x.defined() || (x.is_contiguous() &&
                                       std::bit_cast<std::uintptr_t>(x.const_data_ptr()) % 16 == 0);
  return is_fit ? x : x.detach().clone(at::MemoryFormat::Contiguous);
}

cuda::TokenRows rows_in(const at::Tensor& x, at::ScalarType type, std::int64_t width) {
  return {element_of(type), x.numel() / x.size(-1), static_cast<int>(width)};
}

/// The inputs, in the order of their gradients, and then what the forward pass kept.
enum NormTensor : std::uint8_t { kStream, kTerm, kGain, kShift, kSum, kMoments, kSeed };

/// `shared` has no pointers, since saved tensors may have moved.
cuda::ResidualNorm with_tensors(cuda::ResidualNorm shared, const Tensors& t) {
  shared.seed = memory_of<std::int64_t>(t[kSeed]);
  shared.weight = memory_of<float>(t[kGain]);
  shared.moments = memory_of<cuda::Moments>(t[kMoments]);
  return shared;
}

Tensors norm_backward(const cuda::ResidualNorm& shared, at::ScalarType type, Tensors t,
                      const Tensors& grads, const std::vector<bool>& needed) {
  std::transform(t.begin(), t.begin() + kSeed, t.begin(), aligned);
  const at::Tensor& sum = t[kSum];
  const at::Tensor of_sum = aligned(grads[0]);
  const at::Tensor of_normed =
      grads[1].defined()
          ? aligned(grads[1])
          : at::zeros(sum.sizes(), sum.options().dtype(shared.normed_is_float ? at::kFloat : type));
  const at::Tensor of_x = at::empty_like(sum);
  const at::Tensor of_term = t[kTerm].defined() ? at::empty_like(sum, type) : at::Tensor();
  const at::Tensor of_blocks =
      sum.new_empty({needed[kShift] ? 2 : 1, shared.width, shared.blocks()});
  run_on(sum.device(), cuda::run,
         cuda::NormBackward{with_tensors(shared, t), memory_of<float>(sum), of_normed.data_ptr(),
                            memory_of<float>(of_sum), memory_of<float>(of_x),
                            memory_of<Bits>(of_term), needed[kShift], memory_of<float>(of_blocks)});
  const Tensors of_weights = of_blocks.sum(2).unbind();
  return {of_x, of_term, of_weights.front(), of_weights.back()};
}

/// The result, or with `grad` the gradient of `x`.
at::Tensor activate(bool is_gated, const at::Tensor& given, const at::Tensor& given_grad) {
  const at::Tensor x = aligned(given);
  const at::Tensor grad = aligned(given_grad);
  const std::int64_t width = x.size(-1) / (is_gated ? 2 : 1);
  at::DimVector sizes(x.sizes());
  sizes.back() = grad.defined() ? x.size(-1) : width;
  at::Tensor out = at::empty(sizes, x.options());
  run_on(x.device(), cuda::run,
         cuda::Activation{rows_in(x, x.scalar_type(), width), is_gated, memory_of<Bits>(x),
                          memory_of<Bits>(grad), memory_of<Bits>(out)});
  return out;
}

/// `x` is the norm's input, for its backward pass.
void turn_heads(const QueriesAndKeys& steps, bool is_backward, const at::Tensor& in,
                const at::Tensor& out, const at::Tensor& x = {}) {
  const at::Tensor angles = aligned(steps.rotations);
  run_on(in.device(), cuda::run,
         cuda::QueriesAndKeys{rows_in(in, in.scalar_type(), steps.width),
                              static_cast<int>(in.size(-1) / steps.width),
                              static_cast<int>(steps.heads), is_backward,
                              steps.are_normed ? static_cast<float>(kQkNormEpsilon) : 0,
                              angles.defined() && angles.is_complex(), memory_of<float>(angles),
                              angles.defined() ? angles.numel() / angles.size(-1) : 1,
                              memory_of<Bits>(x), memory_of<Bits>(in), memory_of<Bits>(out)});
}

}  // namespace

std::optional<std::string> why_gpu_layers_cannot_run_on(at::Device gpu) {
  if (gpu::properties(gpu).capability < cuda::kLeastLayerCapability) {
    return "need a GPU of compute capability 7.5 or later";
  }
  if (!cuda::layers_are_built()) {
    return "need a build with HEADWISE_CUDA_KERNEL";
  }
  return std::nullopt;
}

std::optional<NormedSum> normed_sum_on_gpu(Residual stream, const NormWeights& norm,
                                           bool for_products) {
  const at::Tensor& x = stream.x;
  const at::ScalarType type = autocast_type(x);
  const auto is_like = [&](const at::Tensor& y, at::IntArrayRef sizes, at::ScalarType its_type) {
    return !y.defined() || (is_plain(y) && y.device() == x.device() && y.sizes() == sizes &&
                            y.scalar_type() == its_type);
  };
  if (x.scalar_type() != at::kFloat || !has_16_bits(type) ||
      !suits(GpuLayer::Norm, x, cuda::kChunk) || x.size(-1) > cuda::ResidualNorm::kWidest ||
      !is_like(stream.term, x.sizes(), type) || !is_like(norm.weight, x.size(-1), at::kFloat) ||
      !is_like(norm.bias, x.size(-1), at::kFloat)) {
    return std::nullopt;
  }
  const double rate = stream.dropout;
  if (rate > 0 && !stream.seed.defined()) {
    stream.seed = draw_seed(x.device());
  }
  const cuda::ResidualNorm shared{
      rows_in(x, type, x.size(-1)), norm.centers, !for_products, {rate}};
  const Tensors inputs{x, stream.term, norm.weight, norm.bias};
  Tensors t(inputs.size());
  std::ranges::transform(inputs, t.begin(), aligned);
  const bool is_changed = stream.term.defined() || rate > 0;
  const Tensors kept{is_changed ? at::empty_like(t[kStream]) : t[kStream],
                     at::empty({shared.rows, 2}, x.options()), stream.seed};
  t.insert(t.end(), kept.begin(), kept.end());
  const at::Tensor normed = at::empty_like(t[kStream], for_products ? type : at::kFloat);
  run_on(x.device(), cuda::run,
         cuda::NormForward{with_tensors(shared, t), static_cast<float>(norm.epsilon),
                           memory_of<float>(t[kShift]), memory_of<float>(t[kStream]),
                           memory_of<Bits>(t[kTerm]),
                           is_changed ? memory_of<float>(t[kSum]) : nullptr, normed.data_ptr()});

  const auto formula = [rate, seed = stream.seed, centers = norm.centers, epsilon = norm.epsilon,
                        normed_type = normed.scalar_type()](const Tensors& y) {
    const NormedSum results =
        norm_formula({y[kStream], y[kTerm], rate, seed}, {y[kGain], y[kShift], centers, epsilon});
    return Tensors{results.sum, results.normed.to(normed_type)};
  };
  const auto backward = std::bind_front(norm_backward, shared, type);
  const Tensors results = attach_layer({"GpuNormBackward", inputs, formula, backward, kept},
                                       {t[kSum].detach(), normed});
  return NormedSum{results[0], results[1]};
}

std::optional<at::Tensor> activation_on_gpu(GpuLayer layer, const at::Tensor& x,
                                            at::Tensor (*formula)(const at::Tensor&)) {
  const bool is_gated = layer == GpuLayer::SwiGlu;
  if (!has_16_bits(x.scalar_type()) ||
      !suits(layer, x, is_gated ? 2 * cuda::kChunk : cuda::kChunk)) {
    return std::nullopt;
  }
  const auto backward = [=](const Tensors& saved, const Tensors& grads,
                            const std::vector<bool>& /*needed*/) {
    return Tensors{activate(is_gated, saved[0], grads[0])};
  };
  const auto again = [=](const Tensors& t) { return Tensors{formula(t[0])}; };
  return attach_layer({"GpuActivationBackward", {x}, again, backward},
                      {activate(is_gated, x, {})})[0];
}

bool gpu_takes(const at::Tensor& projection, const QueriesAndKeys& steps) {
  return has_16_bits(projection.scalar_type()) && steps.width % (2L * cuda::kChunk) == 0 &&
         steps.width <= cuda::QueriesAndKeys::kWidest &&
         suits(steps.are_normed ? GpuLayer::QkNorm : GpuLayer::Rotary, projection, steps.width);
}

at::Tensor normed_and_rotated_on_gpu(const at::Tensor& projection, const QueriesAndKeys& steps) {
  const bool keeps_input = steps.are_normed && records_gradients(projection);
  const at::Tensor in = aligned(projection).detach();
  const at::Tensor out = keeps_input ? at::empty_like(in) : in;
  turn_heads(steps, /*is_backward=*/false, in, out);
  const auto formula = [=](const Tensors& t) { return Tensors{normed_and_rotated(t[0], steps)}; };
  const auto backward = [=](const Tensors& saved, const Tensors& grads,
                            const std::vector<bool>& /*needed*/) {
    const at::Tensor grad = aligned(grads[0]);
    turn_heads(steps, /*is_backward=*/true, grad, grad, aligned(saved[0]));
    return Tensors{grad};
  };
  return attach_layer(
      {"GpuQueriesAndKeysBackward", {projection}, formula, backward, {}, {!keeps_input}}, {out})[0];
}

}  // namespace headwise::ops
