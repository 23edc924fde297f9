// LibTorch's fused attention kernels, called through their own forward and backward operators.
// Those heed none of LibTorch's process-wide switches, and leave no node in the autograd graph.
#pragma once

#include "ops/attention/backends/torch_plan.h"
#include "ops/attention/call.h"

namespace headwise::ops {

/// Runs a call that `kernel` takes as it stands: `with_kernel_rows`, with a positive scale, and
/// with no tensor option but a `bias` of the scores' full shape.
at::Tensor run_fused_kernel(FusedKernel kernel, const Call& call);

}  // namespace headwise::ops
