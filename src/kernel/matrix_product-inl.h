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

#include "kernel/product-inl.h"
#include "kernel/scratch.h"
#include "kernel/tasks.h"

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

inline void multiply_block(const MatrixProduct& product, Range rows, Range columns) {
  if (product.rows <= 4 && !product.a.transposed && product.b.transposed) {
    return multiply_few_rows(product, rows, columns);
  }
  constexpr std::int64_t kStrip = kMostVectors * kLanes;
  Scratch& scratch = Scratch::of_this_thread();
  const Matrix b{scratch.right.reserve(kProductDepth * kStrip), kStrip};
  // The last strip may end inside a vector, so it is summed here and copied out at the end.
  const Matrix edge{scratch.edge.reserve(rows.size() * kStrip), kStrip};
  const Matrix c = Matrix{product.c, product.columns}.from(rows.begin);

  const std::int64_t step =
      padded(divide_up(product.depth, divide_up(product.depth, kProductDepth)));
  for (std::int64_t index = 0; index * step < product.depth; ++index) {
    const Range depth = nth_range(index, step, product.depth);
    MatrixView a{product.a.data, product.a.stride};
    if (product.a.transposed) {
      const Matrix packed{scratch.left.reserve(rows.size() * (step + kLanes)), step + kLanes};
      pack(product.a, rows, depth, packed);
      a = packed.view();
    } else {
      a = a.from(rows.begin, depth.begin);
    }

    for (std::int64_t first = columns.begin; first < columns.end; first += kStrip) {
      const Range strip = columns.within({first, first + kStrip});
      const bool ragged = strip.size() % kLanes != 0;
      const Matrix sums = ragged ? edge : c.from(0, first);
      const bool starts_from_bias = index == 0 && product.bias != nullptr;
      for (std::int64_t i = 0; starts_from_bias && i < rows.size(); ++i) {
        write_row(product.bias + first, strip.size(), sums[i], Write::Set);
      }
      pack(product.b, depth, strip, b);
      multiply<Left::AsIs>({.a = a,
                            .b = b.view(),
                            .c = sums,
                            .rows = rows.size(),
                            .columns = padded(strip.size()),
                            .depth = depth.size(),
                            .mode = index > 0 || starts_from_bias ? Write::Add : Write::Set});
      for (std::int64_t i = 0; ragged && depth.end == product.depth && i < rows.size(); ++i) {
        write_row(edge[i], strip.size(), c[i] + first, Write::Set);
      }
    }
  }
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
