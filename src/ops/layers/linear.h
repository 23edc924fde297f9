// Matrix products for the layers around attention.
//
// MKL, which LibTorch uses on x86, is slow on AMD's CPUs at small sizes, and leaves their AVX-512
// unused. There, float32 products go through headwise's kernel; elsewhere they are LibTorch's own.
#pragma once

#include <ATen/core/Tensor.h>

namespace headwise::ops {

/// x W^T + bias, as at::linear.
at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {});

/// a b for two matrices, as at::mm.
inline at::Tensor matrix_product(const at::Tensor& a, const at::Tensor& b) {
  return ops::linear(a, b.t());
}

/// `linear` through the kernel on any CPU. The tensors are float32 and not empty.
at::Tensor linear_in_kernel(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);

}  // namespace headwise::ops
