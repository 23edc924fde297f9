#include <c10/util/Exception.h>

#include "gpu/runtime.h"

#ifdef HEADWISE_CUDA_GRAPHS
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/ones.h>
#include <c10/cuda/CUDACachingAllocator.h>
#endif

namespace headwise::gpu {

#ifdef HEADWISE_CUDA_GRAPHS
namespace {

bool succeeds(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

/// Ending a capture that CUDA has invalidated frees the stream, but throws. LibTorch 2.11 then
/// leaves its allocators and generator in capture mode; later releases refuse a second tidying.
void abandon(at::cuda::CUDAGraph& graph, c10::MempoolId_t pool) {
  if (succeeds([&] { graph.capture_end(); })) {
    return;
  }
  succeeds([&] {
    c10::cuda::CUDACachingAllocator::endAllocateToPool(c10::cuda::current_device(), pool);
    at::getHostAllocator(at::kCUDA)->end_allocate_to_pool(pool);
    c10::cuda::CUDACachingAllocator::releasePool(c10::cuda::current_device(), pool);
  });
  succeeds([] {  // only a capture that ends well releases the generator
    at::cuda::CUDAGraph trivial;
    trivial.capture_begin();
    at::ones({1}, at::kCUDA);
    trivial.capture_end();
  });
}

class CudaGraph : public Graph {
 public:
  explicit CudaGraph(const CudaGraph* neighbour)
      : pool_(neighbour ? neighbour->pool_ : at::cuda::graph_pool_handle()) {}

  void capture(const std::function<void()>& work) override {
    graph_ = std::make_unique<at::cuda::CUDAGraph>();
    graph_->capture_begin(pool_);
    try {
      work();
      graph_->capture_end();
    } catch (...) {
      abandon(*graph_, pool_);
      throw;
    }
  }

  void replay() override { graph_->replay(); }

 private:
  c10::MempoolId_t pool_;
  std::unique_ptr<at::cuda::CUDAGraph> graph_;
};

}  // namespace

std::unique_ptr<Graph> new_graph(const Graph* neighbour) {
  return std::make_unique<CudaGraph>(static_cast<const CudaGraph*>(neighbour));
}
#else
std::unique_ptr<Graph> new_graph(const Graph* /*neighbour*/) {
  TORCH_CHECK(false,
              "this headwise was built without CUDA graphs, which need CUDA Toolkit 12.4 or later");
}
#endif

}  // namespace headwise::gpu
