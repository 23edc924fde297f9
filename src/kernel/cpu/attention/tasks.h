// The pieces that schedule.cpp cuts a problem into, and dispatch.cpp runs in SIMD.
#pragma once

#include <cstdint>

#include "kernel/cpu/attention/panel.h"
#include "kernel/problem.h"
#include "kernel/range.h"

namespace headwise::kernel {

/// A share of one key/value head's panels against a share of its key blocks.
struct BackwardTask {
  std::int64_t batch = 0;
  std::int64_t kv_head = 0;
  std::int64_t panel_rows = kTileRows;
  Share panels;
  Share blocks;
  bool first = true;  // the first task to reach these gradients sets them; later ones add
  double* grad_relative_bias = nullptr;  // optional; no task beside it adds to the same heads
};

/// All rows of some key/value heads, which must see the same keys.
struct FewRowsTask {
  std::int64_t batch = 0;
  Range kv_heads;
  Range keys;
};

/// Attention over `keys` alone. The range that starts at key 0 takes the sink. The worker is likely
/// to take `next` afterwards.
void run_forward(const Panel& panel, const Panel& next, Range keys, const ForwardResult& result);
void run_few_rows(const Problem& problem, const FewRowsTask& task, const ForwardResult& result);

void run_backward(const Problem& problem, const BackwardTask& task, const BackwardInputs& inputs,
                  const Gradients& gradients);

/// The same passes for a run of key/value heads, counted through the batch, with one in each lane.
void run_small_forward(const Problem& problem, Range kv_heads, const ForwardResult& result);
void run_small_backward(const Problem& problem, Range kv_heads, const Input& grad_out,
                        const Gradients& gradients);

}  // namespace headwise::kernel
