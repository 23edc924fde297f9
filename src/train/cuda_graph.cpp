#include "train/cuda_graph.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/cuda.h>

#include "gpu/runtime.h"

namespace headwise::train {

std::function<void()> as_cuda_graph(const std::function<void()>& step, c10::Device device) {
  TORCH_CHECK(device.is_cuda(), "a CUDA graph needs a GPU, but the run is on ", device);
  const c10::Stream side = c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(device);
  const auto on_side_stream = [side](const std::function<void()>& work) {
    torch::cuda::synchronize(side.device_index());
    const c10::StreamGuard guard(side);
    work();
    torch::cuda::synchronize(side.device_index());
  };
  // The first steps set up libraries and workspaces, which a capture cannot do.
  constexpr int kWarmUpSteps = 3;
  const std::shared_ptr<gpu::Graph> graph = gpu::new_graph();
  return [=, prepared = 0]() mutable {
    if (prepared <= kWarmUpSteps) {
      on_side_stream([&] { prepared < kWarmUpSteps ? step() : graph->capture(step); });
      ++prepared;
    }
    if (prepared > kWarmUpSteps) {
      graph->replay();
    }
  };
}

}  // namespace headwise::train
