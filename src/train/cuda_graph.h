#pragma once

#include <c10/core/Device.h>

#include <functional>

namespace headwise::train {

/// A function that does what `step` does: by calling it the first few times, and from then on
/// by replaying a CUDA graph of it. Throws if `device` is no GPU, or graphs were not built.
std::function<void()> as_cuda_graph(const std::function<void()>& step, c10::Device device);

}  // namespace headwise::train
