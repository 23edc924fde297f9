#include "train/cuda_graph.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/cuda.h>

#include "headwise/train/trainer.h"

namespace headwise::train {
namespace {

constexpr const char* kTooLittleMemory = "the GPU has too little memory for a graph";

/// Always the same one, since cuBLAS keeps a workspace for every stream that it has met.
c10::Stream side_stream(c10::Device device) {
  thread_local std::map<c10::DeviceIndex, c10::Stream> streams;
  const c10::impl::VirtualGuardImpl devices(c10::kCUDA);
  return streams.emplace(device.index(), devices.getStreamFromGlobalPool(device)).first->second;
}

}  // namespace

CudaGraphs::CudaGraphs(c10::Device device, bool required) : required_(required) {
  unless_it_fails([&] {
    TORCH_CHECK(device.is_cuda(), "a CUDA graph needs a GPU, but the run is on ", device);
    gpu::new_graph();  // which throws in a build that has none
    side_ = side_stream(device);
  });
}

void CudaGraphs::run(std::int64_t shape, const std::function<void()>& work) {
  if (!why_none_ && !is_warm(shape)) {
    on_side_stream([&] {
      graphs_.clear();  // the work needs their memory; they are captured again
      work();
    });
    warm_ups_.insert(shape);
    return;
  }
  if (would_capture(shape)) {
    unless_it_fails([&] {
      auto graph = gpu::new_graph(graphs_.empty() ? nullptr : graphs_.begin()->second.get());
      on_side_stream([&] {
        // A capture can neither use nor free what the warm-up or an earlier run left in the cache.
        c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
        graph->capture(work);
      });
      graphs_[shape] = std::move(graph);
    });
  }
  why_none_ ? work() : graphs_.at(shape)->replay();
}

bool CudaGraphs::would_capture(std::int64_t shape) const {
  return !why_none_ && is_warm(shape) && !graphs_.contains(shape);
}

void CudaGraphs::give_up(const std::string& reason) {
  TORCH_CHECK(!required_, reason);
  graphs_.clear();
  why_none_ = why_none_.value_or(reason);
}

bool CudaGraphs::give_up_for_memory() {
  if (required_ || graphs_.empty()) {
    return false;
  }
  give_up(kTooLittleMemory);
  return true;
}

/// The first calls set up libraries, workspaces and tables, which a capture cannot do.
bool CudaGraphs::is_warm(std::int64_t shape) const {
  constexpr std::size_t kLeastWarmUps = 3;
  return warm_ups_.size() >= kLeastWarmUps && warm_ups_.contains(shape);
}

void CudaGraphs::on_side_stream(const std::function<void()>& work) const {
  torch::cuda::synchronize(side_.device_index());
  const c10::StreamGuard guard(side_);
  work();
  torch::cuda::synchronize(side_.device_index());
}

void CudaGraphs::unless_it_fails(const std::function<void()>& attempt) {
  if (required_) {
    return attempt();
  }
  try {
    attempt();
  } catch (const StopTraining&) {
    throw;
  } catch (const c10::OutOfMemoryError&) {
    give_up(kTooLittleMemory);
  } catch (const std::exception& error) {
    const std::string message = error.what();
    give_up(message.substr(0, message.find('\n')));
  }
}

}  // namespace headwise::train
