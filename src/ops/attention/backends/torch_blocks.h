#pragma once

#include <functional>

#include "ops/attention/call.h"

namespace headwise::ops {

/// Runs `attend` on `block_queries` queries at a time, over just the keys that they can see.
/// The backward pass computes each block again, so memory is linear in the length.
at::Tensor attention_in_blocks(const Call& call, std::int64_t block_queries,
                               const std::function<at::Tensor(const Call&)>& attend);

}  // namespace headwise::ops
