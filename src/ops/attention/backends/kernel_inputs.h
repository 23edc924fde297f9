// From tensors to the pointers and strides that headwise's own kernels take.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "ops/attention/call.h"

namespace headwise::ops {

/// A dimension of size 1 gets stride 0, which broadcasts it.
inline kernel::Strides strides_of(const at::Tensor& x) {
  const auto along = [&](std::int64_t dim) { return x.size(dim) == 1 ? 0 : x.stride(dim); };
  return {along(0), along(1), along(2), along(3)};
}

/// `x` is float32, or undefined.
inline kernel::Output as_output(const at::Tensor& x) {
  return x.defined() ? kernel::Output{x.data_ptr<float>(), strides_of(x)} : kernel::Output{};
}

template <class T>
T* memory_of(const at::Tensor& x) {
  return x.defined() ? static_cast<T*>(x.data_ptr()) : nullptr;
}

inline kernel::Element element_of(at::ScalarType type) {
  switch (type) {
    case at::kBFloat16:
      return kernel::Element::BFloat16;
    case at::kHalf:
      return kernel::Element::Float16;
    case at::kBool:
      return kernel::Element::Bool;
    default:
      return kernel::Element::Float32;
  }
}

/// Keeps alive the copies that some tensors need.
class KernelInputs {
 public:
  kernel::Input strided(const at::Tensor& x) {
    if (!x.defined()) {
      return {};
    }
    const at::Tensor& plain = kept_.emplace_back(x.resolve_neg());
    return {plain.const_data_ptr(), element_of(x.scalar_type()), strides_of(plain)};
  }

  /// Without the seed of dropout, which only the call's own device can read.
  kernel::Problem problem(const Call& call) {
    return {.batch = call.batch(),
            .heads = call.heads(),
            .kv_heads = call.kv_heads(),
            .queries = call.queries(),
            .keys = call.keys(),
            .key_width = call.k.size(3),
            .value_width = call.v.size(3),
            .q = strided(call.q),
            .k = strided(call.k),
            .v = strided(call.v),
            .scale = static_cast<float>(call.scale),
            .softcap = static_cast<float>(call.softcap),
            .query_offset = call.query_offset,
            .reach_back = call.reach_back,
            .reach_ahead = call.reach_ahead,
            .mask = strided(call.mask),
            .bias = strided(call.bias),
            .key_mask = dense<std::uint8_t>(call.key_mask),
            .segments = dense<std::int64_t>(call.key_segments),
            .alibi = dense<float>(call.alibi),
            .sinks = dense<float>(call.sinks),
            .dropout = {call.dropout},
            .features = call.features};
  }

 private:
  template <class T>
  const T* dense(const at::Tensor& x) {
    return x.defined() ? static_cast<const T*>(
                             kept_.emplace_back(x.resolve_neg().contiguous()).const_data_ptr())
                       : nullptr;
  }

  std::vector<at::Tensor> kept_;
};

/// Where a kernel leaves the float32 gradients of the bias and the sinks, if they are wanted.
struct BiasGradients {
  BiasGradients(const Call& call, const Wanted& wanted) {
    const at::TensorOptions floats = call.q.options().dtype(at::kFloat);
    bias = wanted[kBias] ? at::zeros(call.bias.sizes(), floats) : at::Tensor();
    sinks = wanted[kSinks] ? at::empty(call.q.sizes().slice(0, 3), floats) : at::Tensor();
  }
  /// All five, once the kernel has run.
  Trainables after(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const {
    return {q, k, v, bias, sinks.defined() ? sinks.sum(at::IntArrayRef{0, 2}) : sinks};
  }

  at::Tensor bias;
  at::Tensor sinks;  // [B,H,L]
};

}  // namespace headwise::ops
