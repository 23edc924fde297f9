// A general matrix product, made of the same register tile as attention.
#include "kernel/cpu/product/product.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu/product/product.cpp"
#include <hwy/foreach_target.h>  // includes this file again for each SIMD target

#include "kernel/cpu/simd/buffer.h"
#include "kernel/cpu/simd/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {
namespace {

/// The part of the depth that is packed at a time.
constexpr std::int64_t kProductDepth = 256;

/// to[i][j] = factor[rows.begin + i][columns.begin + j]. Zeros fill up each row's last vector.
HWY_NOINLINE void pack(const Factor& factor, Range rows, Range columns, Matrix to) {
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
void multiply_few_rows(const MatrixProduct& product, Range rows, Range columns) {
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

struct ProductBuffers {
  Buffer<float> left, right, edge;
};

/// Some columns of B, packed in strips as wide as a register tile, against all of `rows`.
class ProductBlock {
 public:
  ProductBlock(const MatrixProduct& product, Range columns, Range depth, ProductBuffers& buffers)
      : product_(product),
        columns_(columns),
        depth_(depth),
        buffers_(buffers),
        b_(buffers.right.reserve(depth.size() * round_up(columns.size(), kStrip))) {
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
    const Matrix packed{buffers_.left.reserve(rows.size() * stride), stride};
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
    const Matrix edge{buffers_.edge.reserve(rows.size() * kStrip), kStrip};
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
  ProductBuffers& buffers_;
  float* b_;
};

void multiply_block(const MatrixProduct& product, Range rows, Range columns) {
  if (product.rows <= 4 && !product.a.transposed && product.b.transposed) {
    return multiply_few_rows(product, rows, columns);
  }
  thread_local ProductBuffers buffers;
  const std::int64_t step =
      padded(divide_up(product.depth, divide_up(product.depth, kProductDepth)));
  for (std::int64_t index = 0; index * step < product.depth; ++index) {
    ProductBlock(product, columns, nth_range(index, step, product.depth), buffers).add_to(rows);
  }
}

}  // namespace
}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headwise::kernel {

HWY_EXPORT(multiply_block);

void multiply(const MatrixProduct& product, const Workers& workers) {
  // A block's part of B is packed, and stays in the L2 cache. More blocks are made, until every
  // worker has as many, by cutting whichever side is longer.
  constexpr std::int64_t kColumnStep = 64;      // a multiple of every strip's width
  constexpr std::int64_t kLeastWork = 1 << 16;  // less does not pay for waking a thread
  const std::int64_t work = product.rows * product.columns * product.depth;
  const std::int64_t wanted = std::clamp<std::int64_t>(work / kLeastWork, 1, workers.count);
  const std::int64_t strips = divide_up(product.columns, kColumnStep);
  const std::int64_t strip_floats =
      kColumnStep * std::min(product.depth, HWY_NAMESPACE::kProductDepth);
  std::int64_t across =
      divide_up(strips, std::max<std::int64_t>(l2_floats() / 2 / strip_floats, 1));
  std::int64_t down = 1;
  while (down * across % wanted != 0 && down * across < kTasksPerWorker * wanted) {
    const bool wide = product.columns / across > product.rows / down && across < strips;
    ++(wide ? across : down);
  }
  workers.run(down * across, [&](std::int64_t task) {
    const auto cut = [](std::int64_t size, std::int64_t parts, std::int64_t i, std::int64_t step) {
      return Range{size * i / parts * step, size * (i + 1) / parts * step};
    };
    const Range rows = cut(product.rows, down, task / across, 1);
    if (!rows.empty()) {
      HWY_DYNAMIC_DISPATCH(multiply_block)(
          product, rows,
          cut(strips, across, task % across, kColumnStep).within({0, product.columns}));
    }
  });
}

}  // namespace headwise::kernel
#endif
