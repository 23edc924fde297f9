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

bool is_present() {
  int major = 0;
  return cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) == cudaSuccess &&
         10 * major >= cuda::kLeastCapability;
}

std::shared_ptr<void> upload(const void* host, std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  check(cudaMemcpy(memory, host, bytes, cudaMemcpyHostToDevice));
  return {memory, cudaFree};
}

void download(void* host, const void* source, std::size_t bytes) {
  check(cudaMemcpy(host, source, bytes, cudaMemcpyDeviceToHost));
}

}  // namespace headwise::kernel::test::device
