// From tensors to the pointers and strides that headwise's own kernels take.
#pragma once

#include <vector>

#include "kernel/problem.h"
#include "ops/attention/call.h"

namespace headwise::ops {

/// A dimension of size 1 gets stride 0, which broadcasts it.
kernel::Strides strides_of(const at::Tensor& x);

/// `x` is float32, or undefined.
kernel::Output as_output(const at::Tensor& x);

template <class T>
T* memory_of(const at::Tensor& x) {
  return x.defined() ? static_cast<T*>(x.data_ptr()) : nullptr;
}

/// Keeps alive the copies that some tensors need.
class KernelInputs {
 public:
  kernel::Input strided(const at::Tensor& x);
  /// Without the seed of dropout, which only the call's own device can read.
  kernel::Problem problem(const Call& call);

 private:
  template <class T>
  const T* dense(const at::Tensor& x);

  std::vector<at::Tensor> kept_;
};

/// Where a kernel leaves the float32 gradients of the bias and the sinks, if they are wanted.
struct TermGradients {
  TermGradients(const Call& call, const Wanted& wanted);
  /// All five, once the kernel has run.
  Trainables after(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const;

  at::Tensor bias;
  at::Tensor sinks;  // [B,H,L]
};

}  // namespace headwise::ops
