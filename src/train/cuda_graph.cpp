#include "train/cuda_graph.h"

#ifdef HEADWISE_CUDA_GRAPHS
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/StreamGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/cuda.h>
#endif

namespace headwise::train {

#ifdef HEADWISE_CUDA_GRAPHS
namespace {

class GraphedStep {
 public:
  GraphedStep(std::function<void()> step, c10::Device device)
      : step_(std::move(step)),
        side_stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device.index())) {}

  void run() {
    // The first steps set up libraries and workspaces, which a capture cannot do.
    constexpr std::int64_t kWarmUpSteps = 3;
    const std::int64_t call = calls_++;
    if (call < kWarmUpSteps) {
      on_side_stream(step_);
      return;
    }
    if (call == kWarmUpSteps) {
      on_side_stream([&] {
        graph_.capture_begin();
        step_();  // recorded, not run
        graph_.capture_end();
      });
    }
    graph_.replay();
  }

 private:
  /// A capture cannot use the default stream, and the warm-up must use the capture's.
  void on_side_stream(const std::function<void()>& work) const {
    torch::cuda::synchronize(side_stream_.device_index());
    const c10::StreamGuard guard(side_stream_);
    work();
    torch::cuda::synchronize(side_stream_.device_index());
  }

  std::function<void()> step_;
  c10::Stream side_stream_;
  at::cuda::CUDAGraph graph_;
  std::int64_t calls_ = 0;
};

}  // namespace
#endif

std::function<void()> as_cuda_graph([[maybe_unused]] const std::function<void()>& step,
                                    c10::Device device) {
  TORCH_CHECK(device.is_cuda(), "a CUDA graph needs a GPU, but the run is on ", device);
#ifdef HEADWISE_CUDA_GRAPHS
  return [graphed = std::make_shared<GraphedStep>(step, device)] { graphed->run(); };
#else
  TORCH_CHECK(false, "this headwise was built without CUDA graphs, which need the CUDA Toolkit");
#endif
}

}  // namespace headwise::train
