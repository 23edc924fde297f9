#pragma once

#include <ATen/core/Tensor.h>

#include <random>

namespace headwise::model {

/// From chances [V] on the CPU, such as `sampling_probabilities` gives.
std::int64_t draw_token(const at::Tensor& probabilities, std::mt19937_64& random);

}  // namespace headwise::model
