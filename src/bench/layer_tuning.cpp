#include "bench/layer_tuning.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <set>

#include "bench/measure.h"
#include "gpu/runtime.h"
#include "kernel/range.h"
#include "ops/autocast.h"
#include "ops/layers/activation.h"
#include "ops/layers/gpu_layers.h"
#include "ops/layers/rotary.h"

namespace headwise::bench {
namespace {

using ops::GpuLayer;
using ops::Tensors;

/// So that the last block of a kernel is not full.
constexpr std::int64_t kTokens = 35;

LayerCase norm_case(const char* name, at::ScalarType type, const at::Tensor& x,
                    const at::Tensor& term, bool centers, double dropout) {
  const at::Tensor gain = at::randn({x.size(-1)});
  const auto function = [=](const Tensors& t) {
    const auto [sum, normed] =
        ops::normed_sum({t[0], t[1], dropout, /*seed=*/t[4]}, {t[2], t[3], centers, 1e-3}, centers);
    return Tensors{sum, normed};
  };
  return {GpuLayer::Norm,
          name,
          type,
          {x + 1, term, gain, centers ? at::randn_like(gain) : at::Tensor(),
           at::randint(INT64_MAX, {}, at::kLong)},
          function};
}

LayerCase heads_case(const char* name, at::ScalarType type, const at::Tensor& x,
                     ops::QueriesAndKeys steps, std::optional<RotaryPairing> pairing) {
  const std::int64_t sequences = x.size(0);
  const std::int64_t heads = kernel::divide_up(x.size(2), steps.width);
  const at::Tensor projection = at::randn({sequences, kTokens, 3 * heads * steps.width}).to(type);
  steps.heads = 2 * heads;
  const at::Tensor positions = pairing == RotaryPairing::Adjacent
                                   ? at::arange(kTokens)
                                   : at::randint(99, {sequences, kTokens});
  const at::Tensor rotations = pairing ? ops::rotations_at(at::empty({steps.width}), positions,
                                                           RotaryOptions().pairing(*pairing))
                                       : at::Tensor();
  const auto function = [=](const Tensors& t) {
    const ops::QueriesAndKeys placed{steps.heads, steps.width, steps.are_normed, t[1]};
    return Tensors{ops::gpu_takes(t[0], placed) ? ops::normed_and_rotated_on_gpu(t[0], placed)
                                                : ops::normed_and_rotated(t[0], placed)};
  };
  return {steps.are_normed ? GpuLayer::QkNorm : GpuLayer::Rotary,
          name,
          type,
          {projection, rotations},
          function};
}

bool is_rotations(const LayerCase& layer, std::size_t input) {
  return input == 1 && (layer.layer == GpuLayer::Rotary || layer.layer == GpuLayer::QkNorm);
}

/// Copies of the inputs, which a kernel may overwrite; in float64 on the CPU.
Tensors placed_on(at::Device device, const LayerCase& layer) {
  Tensors placed = layer.inputs;
  for (std::size_t i = 0; i < placed.size(); ++i) {
    at::Tensor& x = placed[i];
    x = x.defined() ? x.to(device) : x;
    if (x.defined() && x.is_floating_point() && !is_rotations(layer, i)) {
      x = (device.is_cpu() ? x.to(at::kDouble) : x).requires_grad_();
    }
  }
  return placed;
}

Tensors gradients_of(const Tensors& outputs, Tensors inputs, const Tensors& grads) {
  std::erase_if(inputs, [](const at::Tensor& x) { return !x.requires_grad(); });
  return torch::autograd::grad(outputs, inputs, grads);
}

at::ScalarType training_type(at::Device device) {
  return gpu::has_bfloat16(device) ? at::kBFloat16 : at::kHalf;
}

}  // namespace

Tensors LayerCase::run(const Tensors& placed, bool in_kernel) const {
  const at::Device device = placed[0].device();
  if (device.is_cpu()) {
    return function(placed);
  }
  const auto restore = c10::make_scope_exit(
      [device, before = ops::profile_of(device)] { ops::use_profile(device, before); });
  const ops::LayerRow row{layer, in_kernel ? 0.0 : 2.0, 1};
  ops::use_profile(device, std::make_shared<ops::Profile>(ops::Profile{.layers = {row}}));
  const ops::AutocastScope autocast(at::kCUDA, type);
  Tensors outputs = function(placed);
  TORCH_CHECK(outputs.back().grad_fn()->name().starts_with("Gpu") == in_kernel,
              "the kernel did not take the call");
  return outputs;
}

std::vector<LayerCase> layer_cases(at::ScalarType type, std::int64_t sequences,
                                   std::int64_t width) {
  const at::Tensor x = at::randn({sequences, kTokens, width});
  const at::Tensor term = at::randn_like(x).to(type);
  const auto activation = [&](GpuLayer layer, const char* name, auto function) {
    return LayerCase{layer,
                     name,
                     type,
                     {at::randn({sequences, kTokens, 4 * width}).to(type)},
                     [=](const Tensors& t) { return Tensors{function(t[0])}; }};
  };
  using enum RotaryPairing;
  return {
      norm_case("dropout, a sum and LayerNorm", type, x, term, /*centers=*/true, 0.2),
      norm_case("LayerNorm alone", type, x, {}, /*centers=*/true, 0),
      norm_case("dropout and LayerNorm", type, x, {}, /*centers=*/true, 0.2),
      norm_case("a sum and RMS norm, in float32", type, x, term, /*centers=*/false, 0),
      activation(GpuLayer::SquaredRelu, "squared ReLU", ops::squared_relu),
      activation(GpuLayer::SwiGlu, "SwiGLU", ops::swiglu),
      heads_case("rotary positions", type, x, {.width = 64}, Adjacent),
      heads_case("rotary positions in halves", type, x, {.width = 48}, SplitHalves),
      heads_case("normed and rotated heads", type, x, {.width = 64, .are_normed = true}, Adjacent),
      heads_case("normed heads", type, x, {.width = 80, .are_normed = true}, std::nullopt)};
}

void check_layer(const LayerCase& layer, at::Device device) {
  Tensors grads;  // which every type holds exactly
  const auto results_on = [&](at::Device where) {
    const Tensors inputs = placed_on(where, layer);
    Tensors results = layer.run(inputs, /*in_kernel=*/true);
    Tensors own_grads;
    for (std::size_t i = 0; i < results.size(); ++i) {
      grads.push_back(at::randn(results[i].sizes()).to(layer.type));
      own_grads.push_back(grads[i].to(results[i].options()));
    }
    std::ranges::copy(gradients_of(results, inputs, own_grads), std::back_inserter(results));
    return results;
  };
  const Tensors exact = results_on(at::kCPU);
  const Tensors found = results_on(device);
  for (std::size_t i = 0; i < exact.size(); ++i) {
    require_right(c10::str("result ", i + 1, " of ", exact.size()), found[i], exact[i],
                  found[i].scalar_type());
  }
}

void check_gpu_layers(at::Device device, const std::function<void(const std::string&)>& begin) {
  for (const at::ScalarType type : std::set{training_type(device), at::kHalf}) {
    for (const std::int64_t width : {40, 136, 264, 512, 520, 1024}) {
      for (const LayerCase& layer : layer_cases(type, /*sequences=*/2, width)) {
        if (width == 264 || layer.layer == GpuLayer::Norm) {  // the others have one variant
          begin(c10::str(type, " at width ", width, " (", layer.name, ")"));
          check_layer(layer, device);
        }
      }
    }
  }
}

ops::LayerRow time_both_ways(GpuLayer layer, at::Device device, std::int64_t sequences) {
  const std::vector<LayerCase> cases = layer_cases(training_type(device), sequences, /*width=*/384);
  const LayerCase& usual = *std::ranges::find(cases, layer, &LayerCase::layer);
  Tensors inputs = placed_on(device, usual);
  if (layer == GpuLayer::Norm) {
    inputs.back() = at::Tensor();  // each draws its own pattern, as in training
  }
  const auto timed = [&](bool in_kernel) {
    Tensors grads = usual.run(inputs, in_kernel);
    std::ranges::transform(grads, grads.begin(), [](const auto& x) { return at::randn_like(x); });
    return Timed{
        [grads] { grads.back().normal_(); },
        [&, grads, in_kernel] { gradients_of(usual.run(inputs, in_kernel), inputs, grads); }};
  };
  const std::vector<Timing> times =
      time_in_turn({timed(true), timed(false)}, device, /*seconds=*/0);
  return {layer, times[0].median, times[1].median};
}

}  // namespace headwise::bench
