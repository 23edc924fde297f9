// The flash backend: hands tensors to the SIMD kernel.
#pragma once

#include <optional>
#include <string>

#include "ops/attention/call.h"

namespace headwise::ops {

/// Completes the sentence "the flash backend ...", or is empty if it takes the call.
std::optional<std::string> why_flash_declines(const Call& call);

at::Tensor flash_attention(const Call& call);

}  // namespace headwise::ops
