#include "kernel/cpu/attention/lookahead.h"

#include <bit>

namespace headwise::kernel {
namespace {

Input as_input(const Output& array) { return {array.data, Element::Float32, array.strides}; }

/// Adds the lines of `count` rows, from the one at `first` on.
void add_rows(const Input& array, const void* first, std::int64_t count, std::int64_t width,
              std::vector<Lines>& to) {
  if (array.strides.column != 1 || array.strides.row == 0) {
    return;
  }
  const std::int64_t stride = array.strides.row * size_of(array.type);
  const auto begin = std::bit_cast<std::intptr_t>(first);
  const std::intptr_t end = begin + width * size_of(array.type);
  for (std::int64_t row = 0; row < count; row += kTileRows) {
    for (std::intptr_t line = begin - begin % kCacheLine; line < end; line += kCacheLine) {
      to.push_back({line + row * stride, stride, std::min(kTileRows, count - row)});
    }
  }
}

/// Part of a [B,H,L,*] array, if there is one.
void add_queries(const Panel& panel, const Input& array, Range rows, Range columns,
                 std::vector<Lines>& to) {
  const std::int64_t group = panel.problem().group_size();
  const std::int64_t end = array ? std::min(rows.begin + group, rows.end) : 0;
  for (std::int64_t row = rows.begin; row < end; ++row) {  // the first of each head
    add_rows(array, panel.row_of(array, row, columns.begin), divide_up(rows.end - row, group),
             columns.size(), to);
  }
}

void add_keys(const Panel& panel, const Input& array, Range keys, std::int64_t width,
              std::vector<Lines>& to) {
  add_rows(array, array.at(panel.batch(), panel.kv_head(), keys.begin), keys.size(), width, to);
}

/// Keys that a panel is likely to start with, where that takes no search.
Range likely_keys(const Panel& panel) {
  const Problem& problem = panel.problem();
  const Range keys = problem.segments == nullptr ? panel.reach_of(panel.rows()) : Range();
  return problem.key_ranges.count > 0 ? keys.within(*panel.row_of(problem.key_ranges, 0)) : keys;
}

}  // namespace

void Lookahead::start(const Sweep& sweep, const Panel& panel, const Panel& next,
                      const Output& result, std::int64_t width) {
  sweep_ = &sweep;
  panel_ = &panel;
  next_ = &next;
  scores_left_ = 0;
  for (const Block& block : sweep.blocks()) {
    scores_left_ += block.scores;
  }
  after_panel_.clear();
  add_queries(next, next.problem().q, next.rows(), {0, next.problem().key_width}, after_panel_);
  add_queries(panel, as_input(result), panel.rows(), {0, width}, after_panel_);
}

void Lookahead::start_forward(const Sweep& sweep, const Panel& panel, const Panel& next,
                              const Output& out) {
  start(sweep, panel, next, out, panel.problem().value_width);
  gradients_ = nullptr;
}

void Lookahead::start_backward(const Sweep& sweep, const Panel& panel, const Panel& next,
                               const BackwardInputs& inputs, const Gradients& gradients) {
  start(sweep, panel, next, gradients.q, panel.problem().key_width);
  gradients_ = &gradients;
  for (const Input& array : {inputs.out, inputs.grad_out}) {
    add_queries(next, array, next.rows(), {0, next.problem().value_width}, after_panel_);
  }
}

void Lookahead::add_block(const Panel& panel, const Tile& block) {
  const Problem& problem = panel.problem();
  add_queries(panel, problem.bias, block.rows, block.keys, prefetches_.waiting);
  if (gradients_ != nullptr) {
    add_queries(panel, as_input(gradients_->bias), block.rows, block.keys, prefetches_.waiting);
  }
  add_keys(panel, problem.v, block.keys, problem.value_width, prefetches_.waiting);
  add_keys(panel, problem.k, block.keys, problem.key_width, prefetches_.waiting);
}

void Lookahead::start_block(const Block& block, std::int64_t multiply_adds) {
  const Problem& problem = panel_->problem();
  std::vector<Lines>& waiting = prefetches_.waiting;
  const std::int64_t share = std::ssize(after_panel_) * block.scores / scores_left_;
  scores_left_ -= block.scores;
  waiting.assign(after_panel_.end() - share, after_panel_.end());
  after_panel_.resize(after_panel_.size() - share);

  if (&block != &sweep_->blocks().back()) {
    add_block(*panel_, *std::next(&block));
  } else if (const Range keys = likely_keys(*next_); !keys.empty()) {
    add_block(*next_, {next_->rows(), keys.within({0, keys.begin + kBlockKeys})});
  }
  std::int64_t depth = problem.key_width + problem.value_width;  // of all the products together
  if (gradients_ != nullptr) {
    add_keys(*panel_, as_input(gradients_->v), block.keys, problem.value_width, waiting);
    add_keys(*panel_, as_input(gradients_->k), block.keys, problem.key_width, waiting);
    depth = 2 * depth + problem.key_width;
  }

  std::int64_t lines = 1;
  for (const Lines& some : waiting) {
    lines += some.count;
  }
  const auto steps_per_line =
      static_cast<std::uint64_t>(block.scores * depth / multiply_adds / lines);
  // At least twice the even pace, so that the last lines too arrive in time.
  prefetches_.shift = static_cast<std::int64_t>(std::bit_width(steps_per_line / 4));
}

}  // namespace headwise::kernel
