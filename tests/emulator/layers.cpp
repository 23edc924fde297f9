// The source of the layers' CUDA kernels, compiled over this folder's primitives.
#include "kernel/cuda/layers/layers.cu"
