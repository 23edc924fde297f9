#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <string>

namespace headwise::bench {

/// Holds the output and the gradients of every variant of our CUDA kernel to the reference, which
/// runs in float64 on the CPU. It calls `begin` with each case's name, and throws at a wrong
/// result.
void check_cuda_kernel(c10::Device device, const std::function<void(const std::string&)>& begin);

}  // namespace headwise::bench
