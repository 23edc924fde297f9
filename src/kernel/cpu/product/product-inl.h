// One block of a general matrix product, made of the same register tile as attention.
#if defined(HEADWISE_KERNEL_MATRIX_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_MATRIX_PRODUCT_INL_H
#undef HEADWISE_KERNEL_MATRIX_PRODUCT_INL_H
#else
#define HEADWISE_KERNEL_MATRIX_PRODUCT_INL_H
#endif

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "kernel/cpu/attention/scratch.h"
#include "kernel/cpu/attention/tasks.h"
#include "kernel/cpu/simd/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

/// to[i][j] = factor[rows.begin + i][columns.begin + j]. Zeros fill up each row's last vector.
HWY_NOINLINE inline void pack(const Factor& factor, Range rows, Range columns, Matrix to) {
  const Input array{factor.data, Element::Float32, {.row = factor.stride, .column = 1}};
  if (!factor.transposed) {
    for (std::int64_t i = 0; i < rows.size(); ++i) {
      read_row(array, array.at(0, 0, rows.begin + i, columns.begin), columns.size(), to[i]);
    }
    return;
  }
  const MatrixView from = MatrixView{factor.data, factor.stride}.from(columns.begin, rows.begin);
  const std::int64_t whole_rows = rows.size() / kLanes * kLanes;
  const std::int64_t whole_columns = columns.size() / kLanes * kLanes;
  transpose(from, whole_columns, whole_rows, to);
  for (std::int64_t i = whole_columns == columns.size() ? whole_rows : 0; i < rows.size(); ++i) {
    for (std::int64_t j = i < whole_rows ? whole_columns : 0; j < padded(columns.size()); ++j) {
      to[i][j] = j < columns.size() ? from[j][i] : 0;
    }
  }
}

/// For a few rows against weights that lie [columns, depth], as in decoding: packing the weights
/// would cost more than the product, so this streams through them once, several at a time.
inline void multiply_few_rows(const MatrixProduct& product, Range rows, Range columns) {
  constexpr std::int64_t kAtOnce = std::min<std::int64_t>(kLanes, 4);
  const MatrixView a{product.a.data, product.a.stride};
  const MatrixView b{product.b.data, product.b.stride};
  const std::int64_t whole = product.depth / kLanes * kLanes;
  // Columns far apart make long, separate streams, which the hardware fetches ahead.
  const std::int64_t gap = divide_up(columns.size(), kAtOnce);
  for (std::int64_t first = columns.begin; first < columns.begin + gap; ++first) {
    const auto column = [&](std::int64_t j) { return std::min(first + j * gap, columns.end - 1); };
    for (std::int64_t i = rows.begin; i < rows.end; ++i) {
      Vec sums[kAtOnce];
      for (Vec& sum : sums) {
        sum = hn::Zero(kFloats);
      }
      for (std::int64_t k = 0; k < whole; k += kLanes) {
        for (std::int64_t j = 0; j < kAtOnce; ++j) {
          sums[j] = hn::MulAdd(load(a[i] + k), load(b[column(j)] + k), sums[j]);
        }
      }
      float totals[kLanes];
      store(sum_each(sums), totals);
      for (std::int64_t j = 0; j < kAtOnce; ++j) {
        const float bias = product.bias != nullptr ? product.bias[column(j)] : 0;
        product.c[i * product.columns + column(j)] = std::inner_product(
            a[i] + whole, a[i] + product.depth, b[column(j)] + whole, totals[j] + bias);
      }
    }
  }
}

/// Some columns of B, packed in strips as wide as a register tile, against all of `rows`.
class ProductBlock {
 public:
  ProductBlock(const MatrixProduct& product, Range columns, Range depth, Scratch& scratch)
      : product_(product),
        columns_(columns),
        depth_(depth),
        scratch_(scratch),
        b_(scratch.right.reserve(depth.size() * round_up(columns.size(), kStrip))) {
    // A few rows of B at a time, so that it is read in the order in which it lies.
    const std::int64_t step = product.b.transposed ? depth.size() : 8;
    for (std::int64_t k = 0; k < depth.size(); k += step) {
      for (std::int64_t first = columns.begin; first < columns.end; first += kStrip) {
        pack(product.b, depth.within({depth.begin + k, depth.begin + k + step}), strip_at(first),
             packed_strip(first).from(k));
      }
    }
  }

  void add_to(Range rows) const {
    constexpr std::int64_t kRowsAtOnce = 96;  // whole register tiles and vectors on any target
    for (std::int64_t first = rows.begin; first < rows.end; first += kRowsAtOnce) {
      const Range these = rows.within({first, first + kRowsAtOnce});
      const MatrixView a = rows_of_a(these);
      for (std::int64_t column = columns_.begin; column < columns_.end; column += kStrip) {
        multiply_strip(a, these, strip_at(column));
      }
    }
  }

 private:
  static constexpr std::int64_t kStrip = kMostVectors * kLanes;

  Range strip_at(std::int64_t column) const { return columns_.within({column, column + kStrip}); }
  Matrix packed_strip(std::int64_t column) const {
    return {b_ + (column - columns_.begin) * depth_.size(), kStrip};
  }

  MatrixView rows_of_a(Range rows) const {
    if (!product_.a.transposed) {
      return MatrixView{product_.a.data, product_.a.stride}.from(rows.begin, depth_.begin);
    }
    const std::int64_t stride = padded(depth_.size()) + kLanes;  // not a power of two
    const Matrix packed{scratch_.left.reserve(rows.size() * stride), stride};
    pack(product_.a, rows, depth_, packed);
    return packed.view();
  }

  void multiply_strip(MatrixView a, Range rows, Range strip) const {
    const Matrix c = Matrix{product_.c, product_.columns}.from(rows.begin, strip.begin);
    const bool starts_from_bias = depth_.begin == 0 && product_.bias != nullptr;
    for (std::int64_t i = 0; starts_from_bias && i < rows.size(); ++i) {
      write_row(product_.bias + strip.begin, strip.size(), c[i], Write::Set);
    }
    const Write mode = depth_.begin > 0 || starts_from_bias ? Write::Add : Write::Set;
    // The last strip may end inside a vector, so it is summed apart and copied out.
    const bool ragged = strip.size() % kLanes != 0;
    const Matrix edge{scratch_.edge.reserve(rows.size() * kStrip), kStrip};
    multiply<Left::AsIs>({.a = a,
                          .b = packed_strip(strip.begin).view(),
                          .c = ragged ? edge : c,
                          .rows = rows.size(),
                          .columns = padded(strip.size()),
                          .depth = depth_.size(),
                          .mode = ragged ? Write::Set : mode});
    for (std::int64_t i = 0; ragged && i < rows.size(); ++i) {
      write_row(edge[i], strip.size(), c[i], mode);
    }
  }

  const MatrixProduct& product_;
  Range columns_;
  Range depth_;
  Scratch& scratch_;
  float* b_;
};

inline void multiply_block(const MatrixProduct& product, Range rows, Range columns) {
  if (product.rows <= 4 && !product.a.transposed && product.b.transposed) {
    return multiply_few_rows(product, rows, columns);
  }
  const std::int64_t step =
      padded(divide_up(product.depth, divide_up(product.depth, kProductDepth)));
  for (std::int64_t index = 0; index * step < product.depth; ++index) {
    ProductBlock(product, columns, nth_range(index, step, product.depth), Scratch::of_this_thread())
        .add_to(rows);
  }
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
