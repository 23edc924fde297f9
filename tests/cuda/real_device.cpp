#include <cuda_runtime_api.h>

#include <stdexcept>

#include "cuda/device.h"
#include "kernel/cuda/attention.h"

namespace headwise::kernel::test::device {
namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(error));
  }
}

}  // namespace

std::vector<int> capabilities() {
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (10 * major == cuda::kHopper) {
    return {cuda::kLeastCapability, cuda::kHopper};
  }
  return 10 * major >= cuda::kLeastCapability ? std::vector{cuda::kLeastCapability}
                                              : std::vector<int>();
}

std::shared_ptr<void> allocate(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

void copy(void* target, std::size_t target_step, const void* source, std::size_t source_step,
          std::size_t bytes, std::size_t runs) {
  check(cudaMemcpy2D(target, target_step, source, source_step, bytes, runs, cudaMemcpyDefault));
}

}  // namespace headwise::kernel::test::device
