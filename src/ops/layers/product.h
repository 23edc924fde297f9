// A linear layer's three matrix products in the CPU kernel, unseen by autograd. The tensors are
// float32 and not empty.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "kernel/range.h"

namespace headwise::ops {

/// Whether to prefer the kernel to LibTorch for `rows` tokens and this [out, in] weight.
bool kernel_beats_blas(std::int64_t rows, const at::Tensor& weight);

/// Gets each run of a product's elements once, when that is complete and still in the cache.
using Finish = std::function<void(float* product, kernel::Range elements)>;

/// x W^T + bias + addend, where the last two may be undefined.
at::Tensor projected(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                     const at::Tensor& addend = {}, const Finish& finish = {});

/// a b, for a matrix b. The gradient of x is this product of the output's gradient and W.
at::Tensor matrix_product(const at::Tensor& a, const at::Tensor& b, const Finish& finish = {});

at::Tensor weight_gradient(const at::Tensor& grad, const at::Tensor& x);
at::Tensor bias_gradient(const at::Tensor& grad);

}  // namespace headwise::ops
