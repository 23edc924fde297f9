// Several heads side by side, one in each vector lane. Every element of a matrix is then a vector,
// so no lane is wasted however few or narrow the rows are, and no sum crosses lanes.
#if defined(HEADWISE_KERNEL_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_LANES_INL_H
#undef HEADWISE_KERNEL_LANES_INL_H
#else
#define HEADWISE_KERNEL_LANES_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "kernel/cpu/machine.h"
#include "kernel/cpu/simd/buffer.h"
#include "kernel/cpu/simd/register_tile-inl.h"
#include "kernel/problem.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

/// Matrices are multiplied in squares of this side, and have room for whole ones.
constexpr std::int64_t kSquare = 4;

/// `range`, which is not negative, widened to whole squares.
constexpr Range whole_squares(Range range) {
  return range.empty() ? Range{}
                       : Range{range.begin / kSquare * kSquare, round_up(range.end, kSquare)};
}

/// A matrix of vectors. The steps count floats.
struct LaneMatrix {
  float* data = nullptr;
  std::int64_t row_step = 0;
  std::int64_t column_step = kLanes;

  static LaneMatrix in(Buffer<float>& buffer, std::int64_t rows, std::int64_t columns) {
    // An odd number of vectors apart, the rows spread over all of the cache's sets.
    const std::int64_t step = (round_up(columns, kSquare) + 1) * kLanes;
    return {buffer.reserve(round_up(rows, kSquare) * step), step};
  }

  float* at(std::int64_t row, std::int64_t column = 0) const {
    return data + row * row_step + column * column_step;
  }
  LaneMatrix from(std::int64_t row) const { return {at(row), row_step, column_step}; }
  LaneMatrix t() const { return {data, column_step, row_step}; }
};

/// The first kSquare rows of C = A B, over `depth`, in the squares that `columns` reach.
HWY_NOINLINE inline void multiply_lanes(LaneMatrix a, LaneMatrix b, LaneMatrix c, Range columns,
                                        Range depth) {
  constexpr int kColumns = kRegisters / 8;
  columns = whole_squares(columns);
  for (std::int64_t j = columns.begin; j < columns.end; j += kColumns) {
    Vec sums[kSquare * kColumns];
#pragma GCC unroll 16
    for (Vec& sum : sums) {
      sum = hn::Zero(kFloats);
    }
    for (std::int64_t k = depth.begin; k < depth.end; ++k) {
      Vec right[kColumns];
#pragma GCC unroll 4
      for (int column = 0; column < kColumns; ++column) {
        right[column] = load(b.at(k, j + column));
      }
#pragma GCC unroll 16
      for (int i = 0; i < kSquare * kColumns; ++i) {
        sums[i] = hn::MulAdd(load(a.at(i / kColumns, k)), right[i % kColumns], sums[i]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSquare * kColumns; ++i) {
      store(sums[i], c.at(i / kColumns, j + i % kColumns));
    }
  }
}

/// A row for each lane, as `Rows` has them, but at any distances.
template <class Float>
struct LaneRows {
  Float* data = nullptr;
  const std::int64_t* offsets = nullptr;

  Float* operator[](std::int64_t lane) const { return data + offsets[lane]; }
  LaneRows from(std::int64_t lane, std::int64_t column = 0) const {
    return {data + column, offsets + lane};
  }
};

/// Which head each lane has. Spare lanes repeat the last, so they read and write what its own does.
struct LaneHeads {
  /// `kv_heads` count through the whole batch, and are at most kLanes.
  LaneHeads(const Problem& problem, Range kv_heads)
      : count(kv_heads.size()),
        outgrow_caches(problem.row_index(problem.batch, 0, 0) * problem.key_width >
                       4 * l2_floats()) {
    batch[0] = kv_heads.begin / problem.kv_heads;
    kv_head[0] = kv_heads.begin % problem.kv_heads;
    for (std::int64_t lane = 1; lane < kLanes; ++lane) {
      const std::int64_t next = kv_head[lane - 1] + (lane < count ? 1 : 0);
      batch[lane] = batch[lane - 1] + (next == problem.kv_heads ? 1 : 0);
      kv_head[lane] = next == problem.kv_heads ? 0 : next;
    }
  }

  std::int64_t count;
  bool outgrow_caches;  // only then does it pay to fetch their rows ahead
  std::int64_t batch[kLanes];
  std::int64_t kv_head[kLanes];
};

/// One of the caller's arrays, as the lanes see it. Its rows are those of `group` heads, query by
/// query, as in a panel.
template <class Array>
class LaneArray {
 public:
  LaneArray(const LaneHeads& heads, const Array& array, std::int64_t group, std::int64_t width)
      : array_(array),
        heads_(heads.count),
        group_(group),
        width_(width),
        fetches_ahead_(heads.outgrow_caches) {
    for (std::int64_t lane = 0; lane < kLanes; ++lane) {
      offsets_[lane] = array.strides.offset(heads.batch[lane], heads.kv_head[lane] * group, 0, 0);
    }
  }

  /// Reads `rows`, times `factor`, into the first rows of `to`.
  HWY_NOINLINE void read(Range rows, LaneMatrix to, Buffer<float>& staging,
                         float factor = 1) const {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const void* first = array_.at(0, head(row), query(row));
      if (array_.type == Element::Float32 && array_.strides.column == 1) {
        const LaneRows<const float> from{static_cast<const float*>(first), offsets_};
        fetch_ahead(from.data);
        read_floats(from, to.at(row - rows.begin), factor);
        continue;
      }
      const Matrix floats{staging.reserve(kLanes * padded(width_)), padded(width_)};
      for (std::int64_t lane = 0; lane < heads_; ++lane) {
        read_any_row(array_,
                     static_cast<const char*>(first) + offsets_[lane] * size_of(array_.type),
                     width_, floats[lane], 1);
      }
      for (std::int64_t lane = heads_; lane < kLanes; ++lane) {
        write_row(floats[heads_ - 1], floats.stride, floats[lane], Write::Set);
      }
      read_floats(floats.view(), to.at(row - rows.begin), factor);
    }
  }

  /// Writes `rows` from the first rows of `from`, times `factor`.
  HWY_NOINLINE void write(Range rows, LaneMatrix from, float factor = 1) const {
    const std::int64_t whole = width_ / 4 * 4;
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const float* vectors = from.at(row - rows.begin);
      const LaneRows<float> to{array_.at(0, head(row), query(row)), offsets_};
      fetch_ahead(to.data);
      set_each_column(to, whole, [&](std::int64_t j) HWY_ATTR {
        return hn::Mul(load(vectors + j * kLanes), splat(factor));
      });
      for (std::int64_t i = whole * kLanes; i < width_ * kLanes; ++i) {
        to[i % kLanes][i / kLanes] = vectors[i] * factor;
      }
    }
  }

 private:
  std::int64_t query(std::int64_t row) const { return group_ == 1 ? row : row / group_; }
  std::int64_t head(std::int64_t row) const { return group_ == 1 ? 0 : row % group_; }

  /// The lanes make more streams than the hardware follows.
  HWY_INLINE void fetch_ahead(const float* row) const {
    for (std::int64_t lane = 0; fetches_ahead_ && lane < kLanes; ++lane) {
      prefetch<Fetch::ToStream>(row + offsets_[lane] + 2 * array_.strides.row,
                                width_ * std::int64_t{sizeof(float)});
    }
  }

  template <class From>
  HWY_INLINE void read_floats(From from, float* vectors, float factor) const {
    const std::int64_t whole = width_ / 4 * 4;
    for_each_column(from, whole, [&](std::int64_t j, Vec column) HWY_ATTR {
      store(hn::Mul(column, splat(factor)), vectors + j * kLanes);
    });
    for (std::int64_t i = whole * kLanes; i < width_ * kLanes; ++i) {
      vectors[i] = from[i % kLanes][i / kLanes] * factor;
    }
  }

  Array array_;
  std::int64_t heads_;
  std::int64_t group_;
  std::int64_t width_;
  bool fetches_ahead_;
  std::int64_t offsets_[kLanes];
};

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
