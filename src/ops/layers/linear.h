#pragma once

#include <ATen/core/Tensor.h>

namespace headwise::ops {

/// x W^T + bias, as at::linear. docs/kernel.md says where the CPU kernel computes it.
at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {});

/// Whether the kernel can take a linear layer on `rows` tokens of this `width`, and is preferred.
bool linear_suits_kernel(std::int64_t rows, std::int64_t width, const at::Tensor& weight,
                         const at::Tensor& bias);

/// `linear` through the kernel on any CPU. The tensors are float32 and not empty.
at::Tensor linear_in_kernel(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);

}  // namespace headwise::ops
