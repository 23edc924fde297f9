// Rotary positions in two steps, so that queries and keys, layers and calls can share the first.
#pragma once

#include "headwise/ops/rotary.h"

namespace headwise::ops {

/// The cosines and sines that turn `x` at `positions`, [L] or [B,L]: a row for each position.
at::Tensor turns_at(const at::Tensor& x, const at::Tensor& positions, const RotaryOptions& options);

/// The same for the positions 0 to `count` - 1, from a table that is built once and kept. It is
/// undefined where that table would be too large.
at::Tensor first_turns(const at::Tensor& x, std::int64_t count, const RotaryOptions& options);

/// `x` turned by one row of `turns` for each of its tokens.
at::Tensor turned(const at::Tensor& x, const at::Tensor& turns);

/// Throws unless `x` and the options suit each other.
void check_rotary(const at::Tensor& x, const RotaryOptions& options);

}  // namespace headwise::ops
