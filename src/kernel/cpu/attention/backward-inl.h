// The backward pass. Each tile's weights P are computed again from the saved normalizers:
//
//   dV += P^T dO      dS = P * (dO V^T - delta), with delta = dO . O - dLSE for each row
//   dK += dS^T Q      dQ += dS K
//
// A row's 1 / sum is folded into its dO and delta, so P here is just exp(score - max). Where
// dO must stay in bfloat16, P takes it instead.
#if defined(HEADWISE_KERNEL_BACKWARD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_BACKWARD_INL_H
#undef HEADWISE_KERNEL_BACKWARD_INL_H
#else
#define HEADWISE_KERNEL_BACKWARD_INL_H
#endif

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "kernel/cpu/attention/dropout-inl.h"
#include "kernel/cpu/attention/scores-inl.h"
#include "kernel/cpu/attention/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

/// dK and dV of one key/value head, summed a block at a time. The first sum to reach a block
/// sets it, which saves a pass that fills the whole gradient with zeros.
class KeyGradients {
 public:
  KeyGradients(const Problem& problem, const BackwardTask& task, const Gradients& gradients,
               Scratch& scratch)
      : problem_(problem),
        task_(task),
        gradients_(gradients),
        k_{scratch.grad_k.filled(kBlockKeys * padded(problem.key_width), 0),
           padded(problem.key_width)},
        v_{scratch.grad_v.filled(kBlockKeys * padded(problem.value_width), 0),
           padded(problem.value_width)},
        written_(divide_up(problem.keys, kBlockKeys), !task.first) {}

  Matrix k(const Tile& tile) const { return k_.from(tile.keys.begin % kBlockKeys); }
  Matrix v(const Tile& tile) const { return v_.from(tile.keys.begin % kBlockKeys); }

  /// Moves the sums into the gradients. Padding gets zeros, whatever the queries held.
  void flush(std::int64_t block) {
    const Write mode = written_[block] ? Write::Add : Write::Set;
    const Range keys = nth_range(block, kBlockKeys, problem_.keys);
    const Panel head(problem_, task_.batch, task_.kv_head, {});
    const auto move = [&](Matrix sums, std::int64_t width, const Output& to) HWY_ATTR {
      for (std::int64_t key = keys.begin; key < keys.end; ++key) {
        float* row = sums[key - keys.begin];
        if (head.is_padding(key)) {
          std::fill_n(row, width, 0.0F);
        }
        write_row(row, width, to, to.at(task_.batch, task_.kv_head, key), mode);
      }
      std::fill(sums[0], sums[keys.size()], 0.0F);
    };
    move(k_, problem_.key_width, gradients_.k);
    move(v_, problem_.value_width, gradients_.v);
    written_[block] = true;
  }

  void zero_unseen_blocks() {
    for (std::int64_t block = 0; block < std::ssize(written_); ++block) {
      if (!written_[block] && task_.blocks.owns(block)) {
        flush(block);
      }
    }
  }

 private:
  const Problem& problem_;
  const BackwardTask& task_;
  const Gradients& gradients_;
  Matrix k_;  // [block keys, D]
  Matrix v_;  // [block keys, Dv]
  std::vector<bool> written_;
};

class BackwardPass {
 public:
  BackwardPass(const Panel& panel, const Gradients& gradients, Scratch& scratch)
      : panel_(panel),
        problem_(panel.problem()),
        gradients_(gradients),
        scratch_(scratch),
        ranges_(panel, panel.trim(panel.rows(), {0, problem_.keys})),
        scorer_(panel, ranges_, scratch),
        queries_(PanelRows::of_queries(panel, scratch)),
        dropout_(panel, scratch),
        grad_out_(panel, problem_.value_width, scratch.grad_out, scratch.grad_out_transposed,
                  scratch.grad_out_pairs),
        shift_(scratch.max.filled(padded(panel.size()), -kHidden)),
        delta_(scratch.delta.filled(padded(panel.size()), 0)),
        factor_(scratch.sum.filled(padded(panel.size()), 0)),
        grad_q_{scratch.grad_q.filled(panel.size() * padded(problem_.key_width), 0),
                padded(problem_.key_width)} {}

  void run(const BackwardTask& task, const Panel& next, const BackwardInputs& inputs,
           KeyGradients& sums) {
    read_rows(inputs);
    scratch_.sweep.plan(panel_, ranges_, task.blocks);
    scratch_.lookahead.start_backward(scratch_.sweep, panel_, next, inputs, gradients_);
    for (const Block& block : scratch_.sweep.blocks()) {
      visit_tiles(panel_, block, scratch_,
                  [&](const Tile& tile, BlockRows& k, BlockRows& v)
                      HWY_ATTR { add(tile, k, v, sums, task); });
      sums.flush(block.keys.begin / kBlockKeys);
    }
    for (std::int64_t row = 0; row < panel_.size(); ++row) {
      write_row(grad_q_[row], problem_.key_width, gradients_.q, panel_.row_of(gradients_.q, row),
                task.first ? Write::Set : Write::Add, problem_.scale);
    }
  }

 private:
  void read_rows(const BackwardInputs& inputs) {
    const std::int64_t width = problem_.value_width;
    const float kept_scale = problem_.dropout.kept_scale();
    float* out = scratch_.out.reserve(padded(width));
    for (std::int64_t row = 0; row < panel_.size(); ++row) {
      const auto [max, sum] = inputs.normalizers[panel_.row_index(row)];
      float* grad_out = grad_out_.rows()[row];
      const float factor = sum == 0 ? 0 : kept_scale / sum;
      const bool is_folded = !grad_out_.in_pairs() || sum == 0;
      factor_[row] = is_folded ? 1 : factor;
      read_row(inputs.grad_out, panel_.row_of(inputs.grad_out, row), width, grad_out,
               is_folded ? factor : 1);
      read_row(inputs.out, panel_.row_of(inputs.out, row), width, out);
      delta_[row] = dot(grad_out, out, padded(width)) / kept_scale;
      if (inputs.grad_lse != nullptr && sum != 0) {
        delta_[row] -= inputs.grad_lse[panel_.row_index(row)] / (is_folded ? sum : kept_scale);
      }
      shift_[row] = max == kHidden ? 0 : max;
      if (gradients_.sinks != nullptr) {
        gradients_.sinks[panel_.row_index(row)] =
            -std::exp(problem_.sinks[panel_.head(row)] - shift_[row]) * delta_[row] * factor_[row];
      }
    }
    grad_out_.finish();
  }

  HWY_NOINLINE void add(const Tile& tile, BlockRows& k, BlockRows& v, const KeyGradients& sums,
                        const BackwardTask& task) {
    const Matrix weights = tile_matrix(scratch_.scores, tile);
    queries_.dot_with(k, tile, weights, scratch_);
    scorer_.apply_options(tile, weights);
    const Matrix grad_scores = tile_matrix(scratch_.grad_scores, tile);
    grad_out_.dot_with(v, tile, grad_scores, scratch_);
    grad_out_.in_pairs() ? differentiate_softmax<true>(tile, weights, grad_scores)
                         : differentiate_softmax<false>(tile, weights, grad_scores);
    if (gradients_.bias) {
      add_to_bias_gradient(tile, grad_scores.view());
    }
    if (task.grad_relative_bias != nullptr) {
      Diagonals(panel_, tile, scratch_)
          .add_gradient_to(task.grad_relative_bias, grad_scores.view());
    }
    if (problem_.softcap != 0) {
      const float* slopes = scorer_.softcap_slope(tile).data;
      for (std::int64_t i = 0; i < tile.keys.size() * weights.stride; i += kLanes) {
        store(hn::Mul(load(grad_scores.data + i), load(slopes + i)), grad_scores.data + i);
      }
    }

    grad_out_.add_weighted(tile, weights, sums.v(tile), scratch_);
    queries_.add_weighted(tile, grad_scores, sums.k(tile), scratch_);
    k.add_weighted(tile, grad_scores, grad_q_, scratch_);
  }

  /// Turns scores into weights after dropout, and the weights' gradients into the scores'.
  template <bool kInPairs>
  HWY_INLINE void differentiate_softmax(const Tile& tile, Matrix scores, Matrix grads) const {
    dropout_.apply(tile, grads);
    const std::int64_t keys = tile.keys.size();
    for (std::int64_t lane = 0; lane < scores.stride; lane += kLanes) {
      const Vec shift = load(shift_ + tile.rows.begin + lane);
      const Vec delta = load(delta_ + tile.rows.begin + lane);
      const Vec factor = load(factor_ + tile.rows.begin + lane);
#pragma GCC unroll 4
      for (std::int64_t key = 0; key < keys; ++key) {
        Vec weight = exp_nonpositive(hn::Sub(load(scores[key] + lane), shift));
        weight = kInPairs ? hn::Mul(weight, factor) : weight;
        store(weight, scores[key] + lane);
        store(hn::Mul(weight, hn::Sub(load(grads[key] + lane), delta)), grads[key] + lane);
      }
    }
    dropout_.apply(tile, scores);
  }

  void add_to_bias_gradient(const Tile& tile, MatrixView grad_scores) const {
    HWY_ALIGN float by_row[kLanes * kBlockKeys];
    const std::int64_t keys = tile.keys.size();
    for (std::int64_t first = 0; first < tile.rows.size(); first += kLanes) {
      transpose(grad_scores.from(0, first), padded(keys), kLanes, {by_row, kBlockKeys});
      for (std::int64_t lane = 0; lane < std::min(kLanes, tile.rows.size() - first); ++lane) {
        const float* from = by_row + lane * kBlockKeys;
        float* to = panel_.row_of(gradients_.bias, tile.rows.begin + first + lane, tile.keys.begin);
        if (gradients_.bias.strides.column == 0) {
          *to += std::accumulate(from, from + keys, 0.0F);
        } else {
          write_row(from, keys, gradients_.bias, to, Write::Add);
        }
      }
    }
  }

  const Panel& panel_;
  const Problem& problem_;
  const Gradients& gradients_;
  Scratch& scratch_;
  RangeTiles ranges_;
  Scorer scorer_;
  PanelRows queries_;
  DropoutPattern dropout_;
  PanelRows grad_out_;
  float* shift_;   // [rows]
  float* delta_;   // [rows]
  float* factor_;  // [rows], of P, in pairs
  Matrix grad_q_;  // [rows, D], not yet scaled
};

inline void backward_task(const Problem& problem, const BackwardTask& task,
                          const BackwardInputs& inputs, const Gradients& gradients) {
  Scratch& scratch = Scratch::of_this_thread();
  KeyGradients sums(problem, task, gradients, scratch);
  // After its last panel, the worker is likely to go on with the next head.
  const std::int64_t panels = divide_up(problem.group_rows(), task.panel_rows);
  const auto panel_at = [&](std::int64_t index) {
    return Panel::of_head(problem, task.batch * problem.kv_heads + task.kv_head + index / panels,
                          nth_range(index % panels, task.panel_rows, problem.group_rows()));
  };
  for (std::int64_t index = task.panels.first_from(0); index < panels;) {
    const Panel panel = panel_at(index);
    index = task.panels.first_from(index + 1);
    BackwardPass(panel, gradients, scratch).run(task, panel_at(index), inputs, sums);
  }
  sums.zero_unseen_blocks();
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
