// Rotary positions in two steps, so that queries and keys, layers and calls can share the first.
#pragma once

#include "headwise/ops/layers/rotary.h"

namespace headwise::ops {

/// How many of a head's features turn.
std::int64_t turned_width(std::int64_t head_width, const RotaryOptions& options);

/// The cosines and sines that rotate `x` at `positions`, [L] or [B,L]: a row for each position.
at::Tensor rotations_at(const at::Tensor& x, const at::Tensor& positions,
                        const RotaryOptions& options);

/// The same for the positions 0 to `count` - 1, which are computed once and cached. It is
/// undefined where they would take too much memory.
at::Tensor first_rotations(const at::Tensor& x, std::int64_t count, const RotaryOptions& options);

/// `x` rotated by one row of `rotations` for each of its tokens.
at::Tensor rotated(const at::Tensor& x, const at::Tensor& rotations);

/// Both steps, with no cache and no complex number, so that any transform can follow them.
at::Tensor rotated_for_tracing(const at::Tensor& x, const at::Tensor& positions,
                               const RotaryOptions& options);

/// Each throws unless its arguments suit each other.
void check_positions(const at::Tensor& x, const at::Tensor& positions);
void check_rotary(const char* owner, std::int64_t head_width, const RotaryOptions& options);
void check_rotary(const at::Tensor& x, const RotaryOptions& options);

}  // namespace headwise::ops
