// The forward pass for a few query rows, as in decoding. Little is done with each key, so it waits
// for memory. It reads K and V once, in their own type, and in the order that they lie: where a
// token's heads are side by side, it takes several heads in turn for each few keys. Unlike a
// tile's, its scores have a key in each vector lane.
#if defined(HEADWISE_KERNEL_FEW_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_FEW_ROWS_INL_H
#undef HEADWISE_KERNEL_FEW_ROWS_INL_H
#else
#define HEADWISE_KERNEL_FEW_ROWS_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "kernel/cpu/attention/scores-inl.h"
#include "kernel/cpu/attention/tasks.h"
#include "kernel/cpu/machine.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

class FewRowsPass {
 public:
  FewRowsPass(const Problem& problem, const FewRowsTask& task, Scratch& scratch)
      : problem_(problem),
        task_(task),
        scratch_(scratch),
        rows_(problem.group_rows()),
        all_rows_(task.kv_heads.size() * rows_),
        first_(panel_of(0)),
        ranges_(first_, first_.trim({0, rows_}, task.keys)),
        queries_(matrix(scratch.q, padded(problem.key_width))),
        scores_(matrix(scratch.scores_by_row, kBlockKeys + kLanes)),
        sums_{scratch.sum.filled(all_rows_ * kLanes, 0), kLanes},
        out_{scratch.out.filled(all_rows_ * padded(problem.value_width), 0),
             padded(problem.value_width)},
        max_(scratch.max.filled(all_rows_, kHidden)),
        decay_(scratch.delta.reserve(all_rows_)) {}

  void run(const ForwardResult& result) {
    for_each_row([&](const Panel& panel, std::int64_t row, std::int64_t index) HWY_ATTR {
      read_row(problem_.q, panel.row_of(problem_.q, row), problem_.key_width, queries_[index],
               in_pairs() ? 1 : problem_.scale);
      if (problem_.sinks != nullptr && task_.keys.begin == 0) {
        max_[index] = problem_.sinks[panel.head(row)];  // a key whose value is zero
        sums_[index][0] = 1;
      }
    });
    factors_ = in_pairs() ? pair_columns(queries_.view(), all_rows_, scratch_.q_pairs.of_columns)
                          : queries_.view();
    scratch_.sweep.plan(first_, ranges_);
    for (const Block& block : scratch_.sweep.blocks()) {
      add(block);
    }
    for_each_row([&](const Panel& panel, std::int64_t row, std::int64_t index) HWY_ATTR {
      const float sum = sum_of_lanes(load(sums_[index]));
      write_row(out_[index], problem_.value_width, panel.row_of(result.out, row), Write::Set,
                sum == 0 ? 0 : 1 / sum);
      result.normalizers[panel.row_index(row)] = {max_[index], sum};
    });
  }

 private:
  static_assert(kFewQueryRows <= kLeastTileRows, "or a block could have several tiles");

  bool in_pairs() const { return has_pair_products() && in_pairs_; }

  std::int64_t bytes_of_a_key(std::int64_t width) const {
    return task_.kv_heads.size() * width * size_of(problem_.k.type);
  }

  Panel panel_of(std::int64_t head) const {
    return {problem_, task_.batch, task_.kv_heads.begin + head, {0, rows_}};
  }

  Matrix matrix(Buffer<float>& buffer, std::int64_t stride) const {
    return {buffer.reserve(all_rows_ * stride), stride};
  }

  template <class Visit>
  HWY_INLINE void for_each_row(const Visit& visit) const {
    for (std::int64_t index = 0; index < all_rows_; ++index) {
      visit(panel_of(index / rows_), index % rows_, index);
    }
  }

  HWY_NOINLINE void add(const Tile& tile) {
    const auto score = [&]<class From>(From, auto keys, std::int64_t row, Range among) HWY_ATTR {
      dot_products<From>(factors_.from(row), rows_, keys, among.size(),
                         scores_.from(row, among.begin), in_pairs() ? problem_.scale : 1);
    };
    in_pairs() ? sweep_in_place<InPairs>(problem_.k, problem_.key_width, tile.keys, score)
               : sweep(problem_.k, problem_.key_width, tile.keys, /*must_copy=*/false, score);
    if (Scorer::may_change(first_, tile)) {
      for (std::int64_t head = 0; head < task_.kv_heads.size(); ++head) {
        apply_options(panel_of(head), tile, scores_.from(head * rows_));
      }
    }
    for (std::int64_t row = 0; row < all_rows_; ++row) {
      exponentiate(row, tile.keys.size());
    }
    add_values(tile.keys);
  }

  void add_values(Range keys) {
    const MatrixView weight_pairs =
        in_pairs() ? pair_columns(scores_.view(), all_rows_, scratch_.tile_pairs.of_columns)
                   : MatrixView();
    const auto add = [&]<class From>(From, auto values, std::int64_t row, Range among) HWY_ATTR {
      const float* decay = among.begin == 0 ? decay_ + row : nullptr;
      if constexpr (std::is_same_v<From, FromBFloat16>) {
        if (in_pairs() && among.size() % 2 == 0) {
          return multiply<Left::AsIs, PairingRows>({weight_pairs.from(row, among.begin / 2),
                                                    {values.data, 2 * values.stride},
                                                    out_.from(row),
                                                    rows_,
                                                    out_.stride,
                                                    among.size() / 2,
                                                    Write::Add,
                                                    decay});
        }
      }
      multiply<Left::AsIs, From>({scores_.from(row, among.begin).view(), values, out_.from(row),
                                  rows_, out_.stride, among.size(), Write::Add, decay});
    };
    sweep(problem_.v, problem_.value_width, keys, first_.has_padding(keys), add);
  }

  /// Calls `visit(head, some of the keys)` for a few keys of each head in turn.
  template <class Visit>
  HWY_INLINE void for_each_part(std::int64_t keys, const Visit& visit) const {
    constexpr std::int64_t kRun = 16;          // of keys, which fills the products' vectors
    constexpr std::int64_t kBytes = 48 << 10;  // about an L1 cache
    // Long keys are each a stream of their own, and memory serves a few streams faster than many.
    const std::int64_t step = std::max(kBytes / bytes_of_a_key(problem_.key_width) / kRun * kRun,
                                       waits_for_memory_ ? kRun / 2 : kRun);
    for (std::int64_t first = 0; first < keys; first += step) {
      for (std::int64_t head = 0; head < task_.kv_heads.size(); ++head) {
        visit(head, Range{first, std::min(first + step, keys)});
      }
    }
  }

  /// Calls `use(From, rows of array, a head's first row, some of the keys)` for each such part.
  template <class From, class Use>
  HWY_INLINE void sweep_in_place(const Input& array, std::int64_t width, Range keys,
                                 const Use& use) const {
    constexpr std::int64_t kTogether = std::is_same_v<From, InPairs> ? 2 : 1;
    const Rows<const typename From::Stored> all{
        static_cast<const From::Stored*>(array.at(task_.batch, task_.kv_heads.begin, keys.begin)),
        array.strides.row / kTogether};
    for_each_part(keys.size(), [&](std::int64_t head, Range among) HWY_ATTR {
      if (waits_for_memory_) {  // the heads share out the next part, and ask for it in its order
        const Range own = nth_part(head, task_.kv_heads.size(), among.size());
        for (std::int64_t key = own.begin; key < own.end; ++key) {
          prefetch<Fetch::ToStream>(all[among.end + key], bytes_of_a_key(width));
        }
      }
      use(From(), all.from(among.begin, head * array.strides.head / kTogether), head * rows_,
          among);
    });
  }

  /// The same in the array's own type, or from a copy, which has whole vectors and no padding.
  template <class Use>
  HWY_INLINE void sweep(const Input& array, std::int64_t width, Range keys, bool must_copy,
                        const Use& use) const {
    if (must_copy || array.strides.column != 1 || width != padded(width)) {
      for_each_part(keys.size(), [&](std::int64_t head, Range among) HWY_ATTR {
        const Range own{keys.begin + among.begin, keys.begin + among.end};
        const BlockRows copy(panel_of(head), array, width, own, scratch_.k, scratch_.k_pairs);
        use(FromFloat32(), copy.floats_from(own.begin), head * rows_, among);
      });
    } else if (array.type == Element::Float32) {
      sweep_in_place<FromFloat32>(array, width, keys, use);
    } else if (array.type == Element::BFloat16) {
      sweep_in_place<FromBFloat16>(array, width, keys, use);
    } else {
      sweep_in_place<FromFloat16>(array, width, keys, use);
    }
  }

  /// The scores pass through a tile's order, in which `Scorer` knows the options.
  void apply_options(const Panel& panel, const Tile& tile, Matrix scores) const {
    const Matrix by_key = tile_matrix(scratch_.scores, tile);
    transpose_slowly(scores.view(), rows_, tile.keys.size(), by_key);
    Scorer(panel, ranges_, scratch_).apply_options(tile, by_key);
    transpose_slowly(by_key.view(), tile.keys.size(), rows_, scores);
  }

  /// Turns a row's scores into exp(score - max), and notes the decay of what came before.
  HWY_INLINE void exponentiate(std::int64_t row, std::int64_t keys) {
    float* scores = scores_[row];
    std::fill(scores + keys, scores + padded(keys), kHidden);
    const Vec old_max = splat(max_[row]);
    Vec max = old_max;
    for (std::int64_t key = 0; key < keys; key += kLanes) {
      max = hn::Max(max, load(scores + key));
    }
    Vec sum = load(sums_[row]);
    decay_[row] = 1;
    if (!hn::AllTrue(kFloats, hn::Eq(max, old_max))) {
      max = hn::MaxOfLanes(kFloats, max);
      const Vec decay = exp_nonpositive(hn::Sub(old_max, finite_shift(max)));
      sum = hn::Mul(sum, decay);
      decay_[row] = hn::GetLane(decay);
      max_[row] = hn::GetLane(max);
    }
    const Vec shift = finite_shift(max);
    for (std::int64_t key = 0; key < keys; key += kLanes) {
      const Vec weight = exp_nonpositive(hn::Sub(load(scores + key), shift));
      store(weight, scores + key);
      sum = hn::Add(sum, weight);
    }
    store(sum, sums_[row]);
  }

  const Problem& problem_;
  const FewRowsTask& task_;
  Scratch& scratch_;
  bool in_pairs_ = multiplies_pairs(problem_);
  /// Whether K and V are too large for any cache. Asking ahead would only slow smaller ones.
  bool waits_for_memory_ = problem_.batch * problem_.kv_heads * problem_.keys *
                               (problem_.key_width + problem_.value_width) *
                               size_of(problem_.k.type) >
                           24 * l2_floats() * std::int64_t{sizeof(float)};
  std::int64_t rows_;  // of one head
  std::int64_t all_rows_;
  Panel first_;  // all heads see the same keys as this one
  RangeTiles ranges_;
  Matrix queries_;      // [all rows, D], scaled unless they are to be pairs
  MatrixView factors_;  // those, or their pairs
  Matrix scores_;       // [all rows, keys of a block], and room for a part's last vector
  Matrix sums_;         // [all rows, lanes]
  Matrix out_;          // [all rows, Dv], not yet divided by the sum
  float* max_;          // [all rows]
  float* decay_;        // [all rows]
};

inline void forward_few_rows(const Problem& problem, const FewRowsTask& task,
                             const ForwardResult& result) {
  FewRowsPass(problem, task, Scratch::of_this_thread()).run(result);
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
