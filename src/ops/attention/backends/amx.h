// The calls that LibTorch's CPU kernel runs faster than headwise's where it has AMX, Intel's
// matrix instructions for bfloat16. docs/performance.md has the measurements.
#pragma once

#include "ops/attention/call.h"

namespace headwise::ops {

/// Whether the call is of that kind. This depends on neither the machine nor the batch.
bool suits_amx(const Call& call);

/// Whether LibTorch uses AMX on this machine.
bool has_amx();

}  // namespace headwise::ops
