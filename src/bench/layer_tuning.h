// What a GPU's profile says of the layers around attention is made from these.
#pragma once

#include "ops/node.h"
#include "ops/profile.h"

namespace headwise::bench {

/// A call of one layer.
struct LayerCase {
  ops::GpuLayer layer;
  std::string name;
  at::ScalarType type;  // autocast's
  ops::Tensors inputs;  // on the CPU
  std::function<ops::Tensors(const ops::Tensors&)> function;

  /// The outputs, for `inputs` as they lie on some device. A GPU computes by its kernel or by the
  /// formula, whatever its profile says.
  ops::Tensors run(const ops::Tensors& placed, bool in_kernel) const;
};

/// One for each way through each kernel, on sequences of 35 tokens. Each layer's first is the usual
/// one. `width` is a multiple of 8.
std::vector<LayerCase> layer_cases(at::ScalarType type, std::int64_t sequences, std::int64_t width);

/// Holds the kernel's outputs and gradients to the formula's in float64, or throws.
void check_layer(const LayerCase& layer, at::Device device);

/// That for every kernel that a GPU can run. It calls `begin` with each case's name.
void check_gpu_layers(at::Device device, const std::function<void(const std::string&)>& begin);

/// Times the layer's usual case in the kernel and by the formula.
ops::LayerRow time_both_ways(ops::GpuLayer layer, at::Device device, std::int64_t sequences);
/// The same at the size that `char-gpu` has. Smaller calls gain more, since launches then count.
ops::LayerRow time_layer(ops::GpuLayer layer, at::Device device);

}  // namespace headwise::bench
