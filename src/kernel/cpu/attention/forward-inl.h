// The forward pass of one panel, by online softmax: each row keeps its largest score so far,
// and its sum and output decay by exp(old max - new max) whenever that grows.
#if defined(HEADWISE_KERNEL_FORWARD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_FORWARD_INL_H
#undef HEADWISE_KERNEL_FORWARD_INL_H
#else
#define HEADWISE_KERNEL_FORWARD_INL_H
#endif

#include <cstdint>

#include "kernel/cpu/attention/dropout-inl.h"
#include "kernel/cpu/attention/scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

class ForwardPass {
 public:
  ForwardPass(const Panel& panel, Range keys, Scratch& scratch)
      : panel_(panel),
        problem_(panel.problem()),
        scratch_(scratch),
        takes_sink_(problem_.sinks != nullptr && keys.begin == 0),
        ranges_(panel, panel.trim(panel.rows(), keys)),
        scorer_(panel, ranges_, scratch),
        queries_(PanelRows::of_queries(panel, scratch)),
        dropout_(panel, scratch),
        max_(scratch.max.filled(padded(panel.size()), kHidden)),
        sum_(scratch.sum.filled(padded(panel.size()), 0)),
        out_{scratch.out.filled(panel.size() * padded(problem_.value_width), 0),
             padded(problem_.value_width)} {}

  void run(const Panel& next, const ForwardResult& result) {
    if (takes_sink_) {
      for (std::int64_t row = 0; row < panel_.size(); ++row) {
        max_[row] = problem_.sinks[panel_.head(row)];  // a key whose value is zero
        sum_[row] = 1;
      }
    }
    scratch_.sweep.plan(panel_, ranges_);
    scratch_.lookahead.start_forward(scratch_.sweep, panel_, next, result.out);
    for (const Block& block : scratch_.sweep.blocks()) {
      visit_tiles(panel_, block, scratch_,
                  [&](const Tile& tile, BlockRows& k, BlockRows& v) HWY_ATTR { add(tile, k, v); });
    }
    const float kept_scale = problem_.dropout.kept_scale();
    for (std::int64_t row = 0; row < panel_.size(); ++row) {
      write_row(out_[row], problem_.value_width, result.out, panel_.row_of(result.out, row),
                Write::Set, sum_[row] == 0 ? 0 : kept_scale / sum_[row]);
      result.normalizers[panel_.row_index(row)] = {max_[row], sum_[row]};
    }
  }

 private:
  HWY_NOINLINE void add(const Tile& tile, BlockRows& k, BlockRows& v) {
    const Matrix weights = tile_matrix(scratch_.scores, tile);
    queries_.dot_with(k, tile, weights, scratch_);
    scorer_.apply_options(tile, weights);
    HWY_ALIGN float decay[kTileRows];
    for (std::int64_t lane = 0; lane < weights.stride; lane += kLanes) {
      store(exponentiate(weights.from(0, lane), tile.keys.size(), tile.rows.begin + lane),
            decay + lane);
    }
    dropout_.apply(tile, weights);
    v.add_weighted(tile, weights, out_, scratch_, decay);
  }

  /// Turns the scores of one vector of rows into exp(score - max), and returns the decay.
  HWY_INLINE Vec exponentiate(Matrix scores, std::int64_t keys, std::int64_t row) {
    const Vec old_max = load(max_ + row);
    const Vec max = hn::Max(old_max, largest(scores.view(), keys));
    const Vec shift = finite_shift(max);
    Vec sum = hn::Zero(kFloats);
#pragma GCC unroll 4
    for (std::int64_t key = 0; key < keys; ++key) {
      const Vec weight = exp_nonpositive(hn::Sub(load(scores[key]), shift));
      store(weight, scores[key]);
      sum = hn::Add(sum, weight);
    }
    const Vec decay = exp_nonpositive(hn::Sub(old_max, shift));
    store(max, max_ + row);
    store(hn::MulAdd(load(sum_ + row), decay, sum), sum_ + row);
    return decay;
  }

  static HWY_INLINE Vec largest(MatrixView scores, std::int64_t keys) {
    Vec max = splat(kHidden);
    std::int64_t key = 0;
    for (; key + 4 <= keys; key += 4) {  // a tree, so that each step need not wait for the last
      max = hn::Max(max, hn::Max(hn::Max(load(scores[key]), load(scores[key + 1])),
                                 hn::Max(load(scores[key + 2]), load(scores[key + 3]))));
    }
    for (; key < keys; ++key) {
      max = hn::Max(max, load(scores[key]));
    }
    return max;
  }

  const Panel& panel_;
  const Problem& problem_;
  Scratch& scratch_;
  bool takes_sink_;
  RangeTiles ranges_;
  Scorer scorer_;
  PanelRows queries_;
  DropoutPattern dropout_;
  float* max_;  // [rows]
  float* sum_;  // [rows]
  Matrix out_;  // [rows, Dv], not yet divided by the sum
};

inline void forward_panel(const Panel& panel, const Panel& next, Range keys,
                          const ForwardResult& result) {
  ForwardPass(panel, keys, Scratch::of_this_thread()).run(next, result);
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
