#pragma once

#include <torch/nn/modules/linear.h>

#include "ops/layers/linear.h"

namespace headwise::nn {

inline torch::nn::Linear make_linear(std::int64_t in, std::int64_t out, bool bias) {
  return torch::nn::Linear(torch::nn::LinearOptions(in, out).bias(bias));
}

/// x W^T + b. Unlike the layer's own `forward`, this works on a const module, and passes
/// an undefined `x` on.
inline at::Tensor project(const torch::nn::Linear& layer, const at::Tensor& x) {
  return x.defined() ? ops::linear(x, layer->weight, layer->bias) : x;
}

/// A list of the tensor, or an empty one if it is undefined.
inline std::vector<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::vector{tensor} : std::vector<at::Tensor>{};
}

}  // namespace headwise::nn
