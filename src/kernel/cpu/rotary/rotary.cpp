#include "kernel/cpu/rotary/rotary.h"

namespace headwise::kernel {
namespace {

/// Pair i is at kStep * i and `gap` further on, in all three rows.
template <int kStep>
void rotate_row(const float* __restrict x, const float* __restrict angles, float* __restrict out,
                std::int64_t pairs, std::int64_t gap, float direction) {
  for (std::int64_t i = 0; i < kStep * pairs; i += kStep) {
    const float cos = angles[i];
    const float sin = angles[i + gap] * direction;
    out[i] = x[i] * cos - x[i + gap] * sin;
    out[i + gap] = x[i + gap] * cos + x[i] * sin;
  }
}

void rotate_tokens(const Rotation r, Range tokens) {
  for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
    const std::int64_t b = token / r.length;
    const std::int64_t i = token % r.length;
    for (std::int64_t h = 0; h < r.heads; ++h) {
      const float* x = r.x.at(b, h, i);
      const float* angles = r.angles.at(b, h, i);
      r.adjacent ? rotate_row<2>(x, angles, r.out.at(b, h, i), r.pairs, 1, r.direction)
                 : rotate_row<1>(x, angles, r.out.at(b, h, i), r.pairs, r.pairs, r.direction);
    }
  }
}

}  // namespace

void rotate(const Rotation& rotation, const Workers& workers) {
  share_rows(rotation.batch * rotation.length, 2 * rotation.heads * rotation.pairs, workers,
             [&](Range tokens) { rotate_tokens(rotation, tokens); });
}

}  // namespace headwise::kernel
