#include "train/cuda_graph.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/cuda.h>

#include "gpu/runtime.h"

namespace headwise::train {
namespace {

class GraphedStep {
 public:
  GraphedStep(std::function<void()> step, c10::Device device)
      : step_(std::move(step)),
        side_stream_(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device)),
        graph_(gpu::new_graph()) {}

  void run() {
    // The first steps set up libraries and workspaces, which a capture cannot do.
    constexpr std::int64_t kWarmUpSteps = 3;
    if (steps_run_ < kWarmUpSteps) {
      on_side_stream(step_);
      ++steps_run_;
      return;
    }
    if (!captured_) {
      on_side_stream([&] { graph_->capture(step_); });
      captured_ = true;
    }
    graph_->replay();
  }

 private:
  void on_side_stream(const std::function<void()>& work) const {
    torch::cuda::synchronize(side_stream_.device_index());
    const c10::StreamGuard guard(side_stream_);
    work();
    torch::cuda::synchronize(side_stream_.device_index());
  }

  std::function<void()> step_;
  c10::Stream side_stream_;
  std::unique_ptr<gpu::Graph> graph_;
  std::int64_t steps_run_ = 0;
  bool captured_ = false;
};

}  // namespace

std::function<void()> as_cuda_graph(const std::function<void()>& step, c10::Device device) {
  TORCH_CHECK(device.is_cuda(), "a CUDA graph needs a GPU, but the run is on ", device);
  return [graphed = std::make_shared<GraphedStep>(step, device)] { graphed->run(); };
}

}  // namespace headwise::train
