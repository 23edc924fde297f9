// Queries, keys and values in the forms that the matrix products want, and those products.
#if defined(HEADWISE_KERNEL_OPERANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_OPERANDS_INL_H
#undef HEADWISE_KERNEL_OPERANDS_INL_H
#else
#define HEADWISE_KERNEL_OPERANDS_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernel/cpu/attention/panel.h"
#include "kernel/cpu/attention/scratch.h"
#include "kernel/cpu/simd/dot_products-inl.h"
#include "kernel/cpu/simd/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

static_assert(kLeastTileRows % kLanes == 0, "a tile must start at a whole vector");

/// Whether the products take bfloat16 as it is. The weights and the scores' gradients are then
/// rounded to it, as in any 16-bit kernel. For a few rows, K must already lie in vectors of pairs.
HWY_INLINE bool multiplies_pairs(const Problem& problem) {
  const Input& k = problem.k;
  const bool lies_in_pairs = k.strides.column == 1 && problem.key_width % (2 * kLanes) == 0 &&
                             (k.strides.batch | k.strides.head | k.strides.row) % 2 == 0 &&
                             std::bit_cast<std::uintptr_t>(k.data) % sizeof(float) == 0;
  return has_pair_products() && problem.q.type == Element::BFloat16 && k.type == problem.q.type &&
         problem.v.type == k.type && (lies_in_pairs || !has_few_rows(problem));
}

/// A tile's numbers are stored as [keys, rows]: one query in each vector lane, so that the
/// softmax over the keys needs no reduction across lanes.
HWY_INLINE Matrix tile_matrix(Buffer<float>& buffer, const Tile& tile) {
  return {buffer.reserve(kBlockKeys * kTileRows), padded(tile.rows.size())};
}

/// For a matrix that a product reads in strips of columns. Rows a multiple of 512 bytes apart would
/// crowd a strip into few sets of the L1 cache.
constexpr std::int64_t strip_stride(std::int64_t width) {
  return padded(width) + (padded(width) % 128 == 0 ? 16 : 0);
}

/// A block's rows of K or V, as floats in whole vectors, with zeros for padding. Pairs are made of
/// them when they are first asked for.
class BlockRows {
 public:
  HWY_NOINLINE BlockRows(const Panel& panel, const Input& array, std::int64_t width, Range keys,
                         Buffer<float>& buffer, PairBuffers& pairs)
      : keys_(keys), in_pairs_(multiplies_pairs(panel.problem())), pairs_(pairs) {
    // A copy is dense and aligned, which pays only if several tiles read it.
    const bool in_place = panel.size() <= kTileRows && array.type == Element::Float32 &&
                          array.strides.column == 1 && width == padded(width) &&
                          !panel.has_padding(keys);
    if (in_place) {
      rows_ = {static_cast<const float*>(array.at(panel.batch(), panel.kv_head(), keys.begin)),
               array.strides.row};
      return;
    }
    const Matrix copy{buffer.reserve(kBlockKeys * strip_stride(width)), strip_stride(width)};
    for (std::int64_t key = keys.begin; key < keys.end; ++key) {
      float* to = copy[key - keys.begin];
      if (panel.is_padding(key)) {
        std::fill_n(to, copy.stride, 0.0F);
      } else {
        read_row(array, array.at(panel.batch(), panel.kv_head(), key), width, to);
      }
    }
    rows_ = copy.view();
  }

  MatrixView floats_from(std::int64_t key) const { return rows_.from(key - keys_.begin); }

  MatrixView column_pairs_from(std::int64_t key) {
    if (column_pairs_.data == nullptr) {
      column_pairs_ = pair_columns(rows_, keys_.size(), pairs_.of_columns);
    }
    return column_pairs_.from(key - keys_.begin);
  }

  /// sums[row] = sums[row] * decay[row] + the sum of weights[key][row] * this[key], over the tile.
  void add_weighted(const Tile& tile, Matrix weights, Matrix sums, Scratch& scratch,
                    const float* decay = nullptr) {
    const auto add = [&]<class From>(From, MatrixView a, MatrixView b,
                                     std::int64_t depth) HWY_ATTR {
      multiply<Left::Transposed, From>({a, b, sums.from(tile.rows.begin), tile.rows.size(),
                                        sums.stride, depth, Write::Add, decay},
                                       scratch.lookahead.prefetches());
    };
    if (!has_pair_products() || !in_pairs_) {
      return add(FromFloat32(), weights.view(), floats_from(tile.keys.begin), tile.keys.size());
    }
    if (row_pairs_.data == nullptr) {
      row_pairs_ = pair_rows(rows_, keys_, pairs_.of_rows);
    }
    add(InPairs(), pair_rows(weights.view(), tile.keys, scratch.tile_pairs.of_rows),
        row_pairs_.from(tile.keys.begin / 2 - keys_.begin / 2),
        pairs_in(tile.keys.end) - tile.keys.begin / 2);
  }

 private:
  Range keys_;
  bool in_pairs_;
  PairBuffers& pairs_;
  MatrixView rows_;
  MatrixView column_pairs_;
  MatrixView row_pairs_;
};

/// Calls `visit(tile, k, v)` for each tile of one of the sweep's blocks.
template <class Visit>
HWY_INLINE void visit_tiles(const Panel& panel, const Block& block, Scratch& scratch,
                            const Visit& visit) {
  const Problem& problem = panel.problem();
  scratch.lookahead.start_block(block,
                                kAccumulators * kLanes * (multiplies_pairs(problem) ? 2 : 1));
  BlockRows k(panel, problem.k, problem.key_width, block.keys, scratch.k, scratch.k_pairs);
  BlockRows v(panel, problem.v, problem.value_width, block.keys, scratch.v, scratch.v_pairs);
  for (const Tile& tile : scratch.sweep.tiles_of(block)) {
    visit(tile, k, v);
  }
}

/// A panel's rows of a [B,H,L,width] array, times a factor, both as they are and transposed. Pairs
/// would round that factor, so there it waits for the products.
class PanelRows {
 public:
  PanelRows(const Panel& panel, std::int64_t width, Buffer<float>& rows, Buffer<float>& transposed,
            PairBuffers& pairs, float factor = 1)
      : width_(width),
        count_(panel.size()),
        few_(has_few_rows(panel.problem())),
        in_pairs_(multiplies_pairs(panel.problem())),
        factor_(factor),
        pairs_(pairs),
        rows_{rows.reserve(padded(count_) * padded(width)), padded(width)},
        transposed_(transposed.reserve(round_up(count_, kTileRows) * padded(width))) {}

  /// The panel's queries, times the scale.
  static PanelRows of_queries(const Panel& panel, Scratch& scratch) {
    const Problem& problem = panel.problem();
    PanelRows queries(panel, problem.key_width, scratch.q, scratch.q_transposed, scratch.q_pairs,
                      problem.scale);
    for (std::int64_t row = 0; row < panel.size(); ++row) {
      read_row(problem.q, panel.row_of(problem.q, row), problem.key_width, queries.rows()[row],
               queries.in_pairs() ? 1 : problem.scale);
    }
    queries.finish();
    return queries;
  }

  bool in_pairs() const { return has_pair_products() && in_pairs_; }
  Matrix rows() const { return rows_; }

  /// Call once the rows are filled in.
  void finish() {
    std::fill(rows_[count_], rows_[padded(count_)], 0.0F);
    factors_ =
        in_pairs() ? pair_columns(rows_.view(), padded(count_), pairs_.of_columns) : rows_.view();
    for (std::int64_t row = 0; !few_ && row < count_; row += kTileRows) {
      transpose(factors_.from(row), padded(std::min(kTileRows, count_ - row)), factors_.stride,
                transposed_at(row));
    }
  }

  /// to[key][row] = keys[key] . this[row], over the tile.
  void dot_with(BlockRows& keys, const Tile& tile, Matrix to, Scratch& scratch) const {
    in_pairs()
        ? dot_with<InPairs>(keys.column_pairs_from(tile.keys.begin), pairs_in(width_), tile, to,
                            scratch)
        : dot_with<FromFloat32>(keys.floats_from(tile.keys.begin), width_, tile, to, scratch);
  }

  /// sums[key] += the sum of weights[key][row] * this[row], over the tile.
  void add_weighted(const Tile& tile, Matrix weights, Matrix sums, Scratch& scratch) {
    const auto add = [&]<class From>(From, MatrixView a, MatrixView b,
                                     std::int64_t depth) HWY_ATTR {
      multiply<Left::AsIs, From>(
          {a, b, sums, tile.keys.size(), sums.stride, depth, Write::Add, nullptr, factor_},
          scratch.lookahead.prefetches());
    };
    if (!in_pairs()) {
      return add(FromFloat32(), weights.view(), rows_.view().from(tile.rows.begin),
                 tile.rows.size());
    }
    if (row_pairs_.data == nullptr) {
      row_pairs_ = pair_rows(rows_.view(), {0, count_}, pairs_.of_rows);
    }
    add(InPairs(), pair_columns(weights.view(), tile.keys.size(), scratch.tile_pairs.of_columns),
        row_pairs_.from(tile.rows.begin / 2), pairs_in(tile.rows.size()));
  }

 private:
  template <class From>
  void dot_with(MatrixView keys, std::int64_t depth, const Tile& tile, Matrix to,
                Scratch& scratch) const {
    if (!few_) {
      return multiply<Left::AsIs, From>({.a = keys,
                                         .b = transposed_at(tile.rows.begin).view(),
                                         .c = to,
                                         .rows = tile.keys.size(),
                                         .columns = to.stride,
                                         .depth = depth,
                                         .factor = factor_},
                                        scratch.lookahead.prefetches());
    }
    // The backward pass must find the very scores that the forward pass did.
    HWY_ALIGN float by_row[kFewQueryRows * kBlockKeys];
    dot_products<From>(factors_, count_, keys, tile.keys.size(), {by_row, kBlockKeys},
                       in_pairs() ? factor_ : 1);
    std::fill(to[0], to[tile.keys.size()], 0.0F);
    transpose_slowly({by_row, kBlockKeys}, count_, tile.keys.size(), to);
  }

  /// Every kTileRows rows are transposed on their own, so that a tile reads adjacent memory.
  Matrix transposed_at(std::int64_t row) const {
    const std::int64_t lane = row % kTileRows;
    return {transposed_ + (row - lane) * factors_.stride + lane, kTileRows};
  }

  std::int64_t width_;
  std::int64_t count_;
  bool few_;
  bool in_pairs_;
  float factor_;
  PairBuffers& pairs_;
  Matrix rows_;
  MatrixView factors_;  // the rows, or their columns in pairs
  MatrixView row_pairs_;
  float* transposed_;
};

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
