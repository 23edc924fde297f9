// What a pass will read and write next, for its products to bring into the cache as they run.
#pragma once

#include <vector>

#include "kernel/cpu/attention/sweep.h"
#include "kernel/cpu/simd/prefetches.h"

namespace headwise::kernel {

/// One object serves many panels in turn, so that it keeps its memory. It refers to a panel's
/// arguments until the next one starts.
class Lookahead {
 public:
  /// `next` is the panel that this thread is likely to take afterwards.
  void start_forward(const Sweep& sweep, const Panel& panel, const Panel& next, const Output& out);
  void start_backward(const Sweep& sweep, const Panel& panel, const Panel& next,
                      const BackwardInputs& inputs, const Gradients& gradients);

  /// Spreads prefetches over one of the sweep's blocks, whose products do `multiply_adds` in each
  /// step. They are for the following block, and for a share of what follows the panel.
  void start_block(const Block& block, std::int64_t multiply_adds);

  Prefetches& prefetches() { return prefetches_; }

 private:
  void start(const Sweep& sweep, const Panel& panel, const Panel& next, const Output& result,
             std::int64_t width);
  void add_block(const Panel& panel, const Tile& block);

  const Sweep* sweep_ = nullptr;
  const Panel* panel_ = nullptr;
  const Panel* next_ = nullptr;
  const Gradients* gradients_ = nullptr;  // null in the forward pass
  std::int64_t scores_left_ = 0;
  std::vector<Lines> after_panel_;
  Prefetches prefetches_;
};

}  // namespace headwise::kernel
