// Takes the place of layers.cu in a build without nvcc.
#include <stdexcept>

#include "kernel/cuda/layers/layers.h"

namespace headwise::kernel::cuda {
namespace {

void refuse() { throw std::runtime_error("headwise was built without its CUDA kernels"); }

}  // namespace

bool layers_are_built() { return false; }

void run(const NormForward& /*pass*/, void* /*stream*/) { refuse(); }
void run(const NormBackward& /*pass*/, void* /*stream*/) { refuse(); }
void run(const Activation& /*pass*/, void* /*stream*/) { refuse(); }
void run(const QueriesAndKeys& /*pass*/, void* /*stream*/) { refuse(); }

}  // namespace headwise::kernel::cuda
