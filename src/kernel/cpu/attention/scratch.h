// Attention's working memory. Only the sweep's list of tiles grows with the length.
#pragma once

#include "kernel/cpu/attention/lookahead.h"
#include "kernel/cpu/simd/buffer.h"

namespace headwise::kernel {

/// For the same matrix in pairs of bfloat16 numbers, which are made in either direction.
struct PairBuffers {
  Buffer<float> of_columns, of_rows;
};

struct Scratch {
  Sweep sweep;
  Lookahead lookahead;
  // One entry for each row of a panel.
  Buffer<float> position, slope, max, sum, delta;
  Buffer<std::uint32_t> dropout_code;
  // A panel's matrices, by rows or transposed.
  Buffer<float> q, q_transposed, out, grad_out, grad_out_transposed, grad_q;
  // A key block's matrices.
  Buffer<float> k, v, grad_k, grad_v;
  // A tile's matrices.
  Buffer<float> scores, scores_by_row, grad_scores, softcap_slope, diagonals;
  PairBuffers q_pairs, grad_out_pairs, k_pairs, v_pairs, tile_pairs;
  // For small heads alone, which also use the others in their own way.
  Buffer<float> real, staging;

  static Scratch& of_this_thread() {
    thread_local Scratch scratch;
    return scratch;
  }
};

}  // namespace headwise::kernel
