// The CUDA kernel's variants for compute capability 9.0, compiled over this folder's primitives.
#include "kernel/cuda/hopper.cu"
