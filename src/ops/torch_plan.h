// How the torch backend runs a call: a pure function of the call's description and the
// device's abilities, so that every choice made for a GPU can be tested without one.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

namespace headwise::ops {

struct Abilities {
  bool cuda = false;
  bool ampere = false;  // compute capability 8.0 or later: FlashAttention and bfloat16
  /// Queries in a block, whose mask or scores take [B,H,block_queries,S] at the most.
  std::int64_t block_queries = 256;
};

/// What `causal`, `window` and `query_offset` hide.
enum class Band : std::uint8_t {
  Nothing,
  Diagonal,     // causal, with L = S
  BottomRight,  // causal, with the last of L < S queries on the last key
  Other,
};

struct Description {
  c10::ScalarType type = c10::kFloat;
  std::int64_t queries = 1;
  std::int64_t keys = 1;
  std::int64_t key_width = 1;
  std::int64_t value_width = 1;
  bool grouped = false;
  Band band = Band::Nothing;
  bool key_mask = false;
  bool mask_varies_by_query = false;  // mask, segments, bias or ALiBi
  bool bias_gradient = false;
  bool softcap_or_sinks = false;
  bool dropout = false;
};

enum class FusedKernel : std::uint8_t {
  None,       // the reference's formula
  Default,    // at::scaled_dot_product_attention, which picks among its kernels, cuDNN too
  Flash,      // FlashAttention alone; its causal flag is bottom-right
  Efficient,  // the memory-efficient kernel alone
};

struct Plan {
  FusedKernel kernel = FusedKernel::None;
  /// In blocks of queries, each computed again in the backward pass.
  bool in_blocks = false;
  bool causal_flag = false;
  /// Whether an additive mask is built, its type, and the multiple that its rows are apart.
  bool masked = false;
  c10::ScalarType mask_type = c10::kFloat;
  std::int64_t mask_alignment = 1;
  bool repeat_kv_heads = false;
  /// The widths after padding with zeros.
  std::int64_t key_width = 0;
  std::int64_t value_width = 0;
};

Plan make_plan(const Description& call, const Abilities& device);

}  // namespace headwise::ops
