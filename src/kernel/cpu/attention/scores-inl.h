// Every option that changes or hides a tile's scores. All passes use this.
#if defined(HEADWISE_KERNEL_SCORES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_SCORES_INL_H
#undef HEADWISE_KERNEL_SCORES_INL_H
#else
#define HEADWISE_KERNEL_SCORES_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernel/cpu/attention/diagonals-inl.h"
#include "kernel/cpu/attention/range_tiles.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

class Scorer {
 public:
  Scorer(const Panel& panel, const RangeTiles& ranges, Scratch& scratch)
      : panel_(panel),
        ranges_(ranges),
        problem_(panel.problem()),
        scratch_(scratch),
        position_(scratch.position.filled(padded(panel.size()), 0)),
        slope_(scratch.slope.reserve(padded(panel.size()))) {
    for (std::int64_t row = 0; row < panel.size(); ++row) {
      position_[row] = static_cast<float>(panel.query(row) - panel.query(0));
      slope_[row] = problem_.alibi != nullptr ? problem_.alibi[panel.head(row)] : 0;
    }
  }

  /// False where `apply_options` would do nothing.
  static bool may_change(const Panel& panel, const Tile& tile) {
    return !panel.problem().features.are_within({Feature::KeyMask, Feature::Sinks, Feature::Lse}) ||
           !panel.is_inside_band(tile) || panel.has_padding(tile.keys);
  }

  /// From scaled dot products as [keys, rows] to scores, with kHidden where a query may not look.
  void apply_options(const Tile& tile, Matrix scores) const {
    if (problem_.softcap != 0) {
      cap(tile, scores);
    }
    if (problem_.bias) {
      combine(problem_.bias, tile, scores,
              [](Vec score, Vec bias) HWY_ATTR { return hn::Add(score, bias); });
    }
    if (problem_.relative_bias) {
      Diagonals(panel_, tile, scratch_).add_bias_to(scores);
    }
    if (problem_.alibi != nullptr) {
      add_alibi(tile, scores);
    }
    if (problem_.key_ranges || !panel_.is_inside_band(tile)) {
      for_each_vector(tile.rows.size(), [&](std::int64_t lane, std::int64_t count) HWY_ATTR {
        const Range rows{tile.rows.begin + lane, tile.rows.begin + lane + count};
        hide_outside_band(rows, tile.keys, scores.from(0, lane));
        hide_outside_ranges(rows.begin, tile.keys, scores.from(0, lane));
      });
    }
    if (panel_.has_padding(tile.keys)) {
      hide_padding(tile, scores);
    }
    if (problem_.segments != nullptr && !panel_.in_one_segment(tile)) {
      hide_other_segments(tile, scores);
    }
    if (problem_.mask && panel_.under_mask(tile) != Visibility::Full) {
      combine(problem_.mask, tile, scores, hide_where_zero);
    }
  }

  /// The softcap's derivative for the tile scored last.
  MatrixView softcap_slope(const Tile& tile) const {
    return tile_matrix(scratch_.softcap_slope, tile).view();
  }

 private:
  static HWY_INLINE Vec hide_where_zero(Vec score, Vec visible) {
    return hn::IfThenElse(hn::Eq(visible, hn::Zero(kFloats)), splat(kHidden), score);
  }

  /// A position as `position_` counts it. Near the panel, where it matters, this is exact.
  Vec relative(std::int64_t position) const {
    return splat(static_cast<float>(position - panel_.position(0)));
  }

  void cap(const Tile& tile, Matrix scores) const {
    float* slopes = tile_matrix(scratch_.softcap_slope, tile).data;
    const Vec cap = splat(problem_.softcap);
    for (std::int64_t i = 0; i < tile.keys.size() * scores.stride; i += kLanes) {
      const Vec x = hn::Div(load(scores.data + i), cap);
      const Vec tanh = hn::IfThenElse(hn::Eq(x, x), hn::Tanh(kFloats, x), x);  // keeps NaN
      store(hn::Mul(tanh, cap), scores.data + i);
      store(hn::NegMulAdd(tanh, tanh, splat(1)), slopes + i);
    }
  }

  /// score = op(score, element), with the elements of a [B,H,L,S] array.
  template <class Op>
  HWY_INLINE void combine(const Input& array, const Tile& tile, Matrix scores, Op op) const {
    HWY_ALIGN float by_row[kLanes * kBlockKeys] = {};
    const std::int64_t keys = tile.keys.size();
    for (std::int64_t first = 0; first < tile.rows.size(); first += kLanes) {
      for (std::int64_t lane = 0; lane < std::min(kLanes, tile.rows.size() - first); ++lane) {
        const std::int64_t row = tile.rows.begin + first + lane;
        read_row(array, panel_.row_of(array, row, tile.keys.begin), keys,
                 by_row + lane * kBlockKeys);
      }
      const Matrix lanes = scores.from(0, first);  // which has room for a whole block of keys
      for_each_column({by_row, kBlockKeys}, padded(keys),
                      [&](std::int64_t key, Vec column)
                          HWY_ATTR { store(op(load(lanes[key]), column), lanes[key]); });
    }
  }

  void add_alibi(const Tile& tile, Matrix scores) const {
    for (std::int64_t key = 0; key < tile.keys.size(); ++key) {
      const Vec here = relative(tile.keys.begin + key);
      for (std::int64_t lane = 0; lane < scores.stride; lane += kLanes) {
        const std::int64_t row = tile.rows.begin + lane;
        const Vec distance = hn::Abs(hn::Sub(load(position_ + row), here));
        store(hn::NegMulAdd(load(slope_ + row), distance, load(scores[key] + lane)),
              scores[key] + lane);
      }
    }
  }

  /// For `rows` of one vector, whose lanes `scores` starts with.
  HWY_INLINE void hide_outside_band(Range rows, Range keys, Matrix scores) const {
    if (panel_.is_inside_band({rows, keys})) {
      return;
    }
    const Vec position = load(position_ + rows.begin);
    for (std::int64_t key = keys.begin; key < keys.end; ++key) {
      const auto outside = hn::Or(hn::Lt(position, relative(key - problem_.reach_ahead)),
                                  hn::Gt(position, relative(key + problem_.reach_back)));
      float* line = scores[key - keys.begin];
      store(hn::IfThenElse(outside, splat(kHidden), load(line)), line);
    }
  }

  void hide_padding(const Tile& tile, Matrix scores) const {
    for (std::int64_t key = 0; key < tile.keys.size(); ++key) {
      if (panel_.is_padding(tile.keys.begin + key)) {
        std::fill_n(scores[key], scores.stride, kHidden);
      }
    }
  }

  void hide_other_segments(const Tile& tile, Matrix scores) const {
    HWY_ALIGN float same[kTileRows] = {};  // refreshed only where the keys' segment changes
    for (std::int64_t key = tile.keys.begin; key < tile.keys.end; ++key) {
      const std::int64_t segment = panel_.key_segments()[key];
      if (key == tile.keys.begin || segment != panel_.key_segments()[key - 1]) {
        for (std::int64_t lane = 0; lane < tile.rows.size(); ++lane) {
          same[lane] =
              panel_.query_segments()[panel_.query(tile.rows.begin + lane)] == segment ? 1 : 0;
        }
      }
      float* line = scores[key - tile.keys.begin];
      for (std::int64_t lane = 0; lane < scores.stride; lane += kLanes) {
        store(hide_where_zero(load(line + lane), load(same + lane)), line + lane);
      }
    }
  }

  /// For the vector of rows from `row` on, whose lanes `scores` starts with.
  HWY_INLINE void hide_outside_ranges(std::int64_t row, Range keys, Matrix scores) const {
    KeyBits doubtful = ranges_.in_doubt(row, keys);
    if (doubtful == 0) {
      return;
    }
    const RangeTiles::RowBits& words = ranges_.rows_of_cell(row, keys.begin);
    for (; doubtful != 0; doubtful &= doubtful - 1) {
      const unsigned key = std::countr_zero(doubtful);
      const auto seen =
          hn::LoadU(kWords, &words[key / RangeTiles::kWordKeys][row % kLeastTileRows]);
      const auto sees = hn::TestBit(seen, hn::Set(kWords, 1U << key % RangeTiles::kWordKeys));
      float* line = scores[key - keys.begin % kBlockKeys];
      store(hn::IfThenElse(hn::RebindMask(kFloats, sees), load(line), splat(kHidden)), line);
    }
  }

  const Panel& panel_;
  const RangeTiles& ranges_;
  const Problem& problem_;
  Scratch& scratch_;
  float* position_;  // [rows], counted from the panel's first query
  float* slope_;     // [rows], ALiBi's
};

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
