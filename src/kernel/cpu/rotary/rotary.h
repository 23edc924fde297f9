#pragma once

#include "kernel/array.h"
#include "kernel/cpu/machine.h"

namespace headwise::kernel {

/// Rotates pairs of features, which are `adjacent` or else half a row apart.
struct Rotation {
  std::int64_t batch = 1;
  std::int64_t heads = 1;
  std::int64_t length = 1;
  std::int64_t pairs = 1;
  bool adjacent = true;
  float direction = 1;  // -1 turns back, which is the backward pass
  Output x;             // [B,H,L,2 * pairs]; only read
  Output angles;        // like x, with a cosine and a sine in place of each pair; only read
  Output out;           // like x
};

void rotate(const Rotation& rotation, const Workers& workers);

}  // namespace headwise::kernel
