// The source of the CUDA kernel, compiled over this folder's primitives.
#include "kernel/cuda/attention.cu"
