#pragma once

#include "ops/attention/backends/profile.h"

namespace headwise::bench {

/// Times our CUDA kernel and the torch backend on a call that is typical of `cell`.
ops::ProfileRow time_row(const ops::ProfileCell& cell, at::Device device);

}  // namespace headwise::bench
