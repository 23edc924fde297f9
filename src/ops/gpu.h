// What lies between LibTorch's tensors and any of headwise's CUDA kernels.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "kernel/array.h"

namespace headwise::ops {

/// Null if `x` is undefined.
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

/// Queues a kernel on the current stream of `device`.
template <class Arguments>
void run_on(at::Device device, void (*kernel)(const Arguments&, void*),
            const Arguments& arguments) {
  const c10::DeviceGuard guard(device);
  const auto* devices = c10::impl::getDeviceGuardImpl(at::kCUDA);
  try {
    kernel(arguments, devices->getStreamNativeHandle(devices->getStream(device)));
  } catch (const std::runtime_error& error) {
    TORCH_CHECK(false, error.what());
  }
}

}  // namespace headwise::ops
