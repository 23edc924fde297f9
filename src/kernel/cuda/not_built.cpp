// Takes the place of attention.cu in a build without nvcc.
#include <stdexcept>

#include "kernel/cuda/attention.h"

namespace headwise::kernel::cuda {

bool is_built() { return false; }

void forward(const Arguments& /*arguments*/, void* /*stream*/) {
  throw std::runtime_error("headwise was built without its CUDA kernel");
}

void backward(const Arguments& arguments, void* stream) { forward(arguments, stream); }

}  // namespace headwise::kernel::cuda
