// What a GPU's profile is made from.
#pragma once

#include "ops/attention/backends/backends.h"
#include "ops/profile.h"

namespace headwise::bench {

/// Holds the output and the gradients of every variant of our CUDA kernel to the reference, which
/// runs in float64 on the CPU. It calls `begin` with each case's name, and throws at a wrong
/// result.
void check_cuda_kernel(c10::Device device, const std::function<void(const std::string&)>& begin);

/// Times our CUDA kernel and the torch backend on a call that is typical of `cell`.
ops::ProfileRow time_row(const ops::ProfileCell& cell, at::Device device);

/// Short calls come first, and those that a slow GPU does not reach stay with the torch backend.
std::vector<ops::ProfileRow> time_grid(at::Device device,
                                       const std::function<void(const std::string&)>& begin);

}  // namespace headwise::bench
