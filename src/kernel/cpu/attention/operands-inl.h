// Queries, keys and values in the forms that the matrix products want.
#if defined(HEADWISE_KERNEL_OPERANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_OPERANDS_INL_H
#undef HEADWISE_KERNEL_OPERANDS_INL_H
#else
#define HEADWISE_KERNEL_OPERANDS_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "kernel/cpu/attention/few_rows-inl.h"
#include "kernel/cpu/attention/panel.h"
#include "kernel/cpu/attention/scratch.h"
#include "kernel/cpu/simd/copy-inl.h"
#include "kernel/cpu/simd/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

/// A tile's numbers are stored as [keys, rows]: one query in each vector lane, so that the
/// softmax over the keys needs no reduction across lanes.
HWY_INLINE Matrix tile_matrix(Buffer<float>& buffer, const Tile& tile) {
  return {buffer.reserve(kBlockKeys * kTileRows), padded(tile.rows.size())};
}

/// A panel's rows of a [B,H,L,width] array, as floats, both as they are and transposed.
class PanelRows {
 public:
  PanelRows(const Panel& panel, std::int64_t width, Buffer<float>& rows, Buffer<float>& transposed)
      : width_(width),
        count_(panel.size()),
        few_(panel.problem().group_rows() <= kFewRows),
        rows_{rows.reserve(padded(count_) * padded(width)), padded(width)},
        transposed_(transposed.reserve(round_up(count_, kTileRows) * padded(width))) {}

  Matrix rows() const { return rows_; }

  /// Call once the rows are filled in.
  void finish() const {
    std::fill(rows_[count_], rows_[few_ ? kFewRows : padded(count_)], 0.0F);
    for (std::int64_t row = 0; !few_ && row < count_; row += kTileRows) {
      transpose(rows_.from(row).view(), padded(std::min(kTileRows, count_ - row)), rows_.stride,
                transposed_at(row));
    }
  }

  /// to[key][row] = keys[key] . rows[row], over the tile.
  void dot_with(MatrixView keys, const Tile& tile, Matrix to) const {
    if (few_) {
      return dot_with_few_rows(keys, tile.keys.size(), rows_.view(), count_, to);
    }
    multiply<Left::AsIs>({.a = keys,
                          .b = transposed_at(tile.rows.begin).view(),
                          .c = to,
                          .rows = tile.keys.size(),
                          .columns = to.stride,
                          .depth = width_});
  }

 private:
  /// Every kTileRows rows are transposed on their own, so that a tile reads adjacent memory.
  Matrix transposed_at(std::int64_t row) const {
    const std::int64_t lane = row % kTileRows;
    return {transposed_ + (row - lane) * rows_.stride + lane, kTileRows};
  }

  std::int64_t width_;
  std::int64_t count_;
  bool few_;
  Matrix rows_;
  float* transposed_;
};

/// A block's rows of K or V, as floats in whole vectors, with zeros for padding.
class BlockRows {
 public:
  BlockRows() = default;

  HWY_NOINLINE BlockRows(const Panel& panel, const Input& array, std::int64_t width, Range keys,
                         Buffer<float>& buffer)
      : first_key_(keys.begin) {
    // A copy is dense and aligned, which pays only if several tiles read it.
    const bool in_place = panel.size() <= kTileRows && array.type == Element::Float32 &&
                          array.strides.column == 1 && width == padded(width) &&
                          !panel.has_padding(keys);
    if (in_place) {
      rows_ = {static_cast<const float*>(array.at(panel.batch(), panel.kv_head(), keys.begin)),
               array.strides.row};
      return;
    }
    const Matrix copy{buffer.reserve(kBlockKeys * padded(width)), padded(width)};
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

  MatrixView of(const Tile& tile) const { return rows_.from(tile.keys.begin - first_key_); }

 private:
  std::int64_t first_key_ = 0;
  MatrixView rows_;
};

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
