// How the torch backend runs a call. It is decided from sizes and types, never from values.
#pragma once

#include <cstdint>

#include "ops/attention/call.h"

namespace headwise::ops {

/// The GPU kernels give a side of their grid to the sequences, and another to the heads.
constexpr std::int64_t kLongestGridSide = 65535;

enum class FusedKernel : std::uint8_t {
  None,       // the reference's formula
  Cpu,        // LibTorch's kernel for the CPU
  Flash,      // FlashAttention, which has windows but takes no mask
  Cudnn,      // which is given only plain or causal calls
  Efficient,  // the memory-efficient kernel
};

/// What goes into the additive mask. The kernel's own flags hide the rest.
enum class Masked : std::uint8_t {
  Nothing,
  Tokens,      // `key_mask` or `segments`
  Everything,  // every option that hides a key or adds to a score
};

struct Plan {
  FusedKernel kernel = FusedKernel::None;
  Masked masked = Masked::Nothing;
  /// If not 0, the call runs in blocks of this many queries.
  std::int64_t block_queries = 0;
  /// The rate that the kernel is given.
  double dropout = 0;
  /// The widths after padding with zeros.
  std::int64_t key_width = 0;
  std::int64_t value_width = 0;
};

Plan make_plan(const Call& call);

/// Whether the plan is faster than headwise's kernel on a CPU with AMX, Intel's matrix instructions
/// for bfloat16. This depends on neither the machine nor the batch.
bool suits_amx(const Call& call);
bool has_amx();

}  // namespace headwise::ops
