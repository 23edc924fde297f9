#pragma once

#include "kernel/cpu/machine.h"

namespace headwise::ops {

/// LibTorch's thread pool, in the form that the kernel takes.
kernel::Workers torch_workers();

}  // namespace headwise::ops
