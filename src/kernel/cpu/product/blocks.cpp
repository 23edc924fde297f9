// A general matrix product, made of the same register tile as attention.
#include "kernel/cpu/product/blocks.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu/product/blocks.cpp"
#include <hwy/foreach_target.h>  // includes this file again for each SIMD target

#include "kernel/cpu/simd/buffer.h"
#include "kernel/cpu/simd/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {
namespace {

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
  // Columns far apart make long, separate streams, which are easy to fetch ahead.
  constexpr std::int64_t kFloatsAhead = 256;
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
          prefetch<Fetch::ToStream>(b[column(j)] + k + kFloatsAhead);
          sums[j] = hn::MulAdd(load(a[i] + k), load(b[column(j)] + k), sums[j]);
        }
      }
      float totals[kLanes];
      store(sum_each(sums), totals);
      for (std::int64_t j = 0; j < kAtOnce; ++j) {
        const std::int64_t element = i * product.columns + column(j);
        const float start = (product.bias != nullptr ? product.bias[column(j)] : 0) +
                            (product.addend != nullptr ? product.addend[element] : 0);
        product.c[element] = std::inner_product(a[i] + whole, a[i] + product.depth,
                                                b[column(j)] + whole, totals[j] + start);
      }
    }
  }
}

void finish(const MatrixProduct& product, Range rows, Range columns) {
  const std::int64_t at_once = columns.size() == product.columns ? rows.size() : 1;
  for (std::int64_t row = rows.begin; product.finish && row < rows.end; row += at_once) {
    product.finish({row * product.columns + columns.begin,
                    (row + at_once - 1) * product.columns + columns.end});
  }
}

struct ProductBuffers {
  Buffer<float> left, right, edge;
  /// The call, and the first column and depth of it, that `right` holds.
  std::array<std::int64_t, 3> packed{};
};

/// Some columns of B, packed in strips as wide as a register tile, against all of `rows`.
class ProductBlock {
 public:
  ProductBlock(const MatrixProduct& product, std::int64_t call, Range columns, Range depth,
               ProductBuffers& buffers)
      : product_(product),
        columns_(columns),
        depth_(depth),
        buffers_(buffers),
        b_(buffers.right.reserve(depth.size() * round_up(columns.size(), kStrip))) {
    const std::array wanted{call, columns.begin, depth.begin};
    if (std::exchange(buffers.packed, wanted) == wanted) {
      return;
    }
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
    constexpr std::int64_t kBandRows = 96;  // whole register tiles and vectors on any target
    const std::int64_t step = depth_step(depth_.size());
    for (std::int64_t first = rows.begin; first < rows.end; first += kBandRows) {
      const Range these = rows.within({first, first + kBandRows});
      for (std::int64_t k = depth_.begin; k < depth_.end; k += step) {
        const Range depth = depth_.within({k, k + step});
        const MatrixView a = part_of_a(these, depth);
        for (std::int64_t column = columns_.begin; column < columns_.end; column += kStrip) {
          multiply_strip(a, these, strip_at(column), depth);
        }
      }
      if (depth_.end == product_.depth) {
        finish(product_, these, columns_);
      }
    }
  }

  static std::int64_t depth_step(std::int64_t depth) {
    return padded(divide_up(depth, divide_up(depth, kProductDepth)));
  }

 private:
  static constexpr std::int64_t kStrip = kMostVectors * kLanes;

  Range strip_at(std::int64_t column) const { return columns_.within({column, column + kStrip}); }
  Matrix packed_strip(std::int64_t column) const {
    return {b_ + (column - columns_.begin) * depth_.size(), kStrip};
  }

  /// As it lies: [rows, depth], or [depth, rows] if it is transposed.
  MatrixView part_of_a(Range rows, Range depth) const {
    const MatrixView a{product_.a.data, product_.a.stride};
    if (!product_.a.transposed) {
      return a.from(rows.begin, depth.begin);
    }
    const std::int64_t stride = (padded(rows.size()) / kLanes | 1) * kLanes;  // not a power of two
    const Matrix packed{buffers_.left.reserve(depth.size() * stride), stride};
    pack({a.data, a.stride}, depth, rows, packed);
    return packed.view();
  }

  /// Sets part of C to the bias and the addend, if there is either.
  bool start(Range rows, Range strip, Matrix c) const {
    const float* bias = product_.bias;
    const MatrixView addend{product_.addend, product_.columns};
    for (std::int64_t i = 0; bias != nullptr && i < rows.size(); ++i) {
      write_row(bias + strip.begin, strip.size(), c[i], Write::Set);
    }
    for (std::int64_t i = 0; addend.data != nullptr && i < rows.size(); ++i) {
      write_row(addend[rows.begin + i] + strip.begin, strip.size(), c[i],
                bias != nullptr ? Write::Add : Write::Set);
    }
    return bias != nullptr || addend.data != nullptr;
  }

  void multiply_strip(MatrixView a, Range rows, Range strip, Range depth) const {
    const Matrix c = Matrix{product_.c, product_.columns}.from(rows.begin, strip.begin);
    const Write mode = depth.begin > 0 || start(rows, strip, c) ? Write::Add : Write::Set;
    // The last strip may end inside a vector, so it is summed apart and copied out.
    const bool ragged = strip.size() % kLanes != 0;
    const Matrix edge{buffers_.edge.reserve(rows.size() * kStrip), kStrip};
    const Product tiles{.a = a,
                        .b = packed_strip(strip.begin).from(depth.begin - depth_.begin).view(),
                        .c = ragged ? edge : c,
                        .rows = rows.size(),
                        .columns = padded(strip.size()),
                        .depth = depth.size(),
                        .mode = ragged ? Write::Set : mode};
    product_.a.transposed ? multiply<Left::Transposed>(tiles) : multiply<Left::AsIs>(tiles);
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

void multiply_block(const MatrixProduct& product, std::int64_t call, Range rows, Range columns) {
  if (product.rows <= 4 && !product.a.transposed && product.b.transposed) {
    multiply_few_rows(product, rows, columns);
    return finish(product, rows, columns);
  }
  thread_local ProductBuffers buffers;
  const bool whole = !product.a.transposed && packs_at_once(product.depth, product.columns);
  const std::int64_t step = whole ? product.depth : ProductBlock::depth_step(product.depth);
  for (std::int64_t index = 0; index * step < product.depth; ++index) {
    ProductBlock(product, call, columns, nth_range(index, step, product.depth), buffers)
        .add_to(rows);
  }
}

void add_rows(const float* x, std::int64_t stride, Range rows, std::int64_t columns, float* sums) {
  for (std::int64_t first = rows.begin; first < rows.end; first += kRowsAtOnce) {
    for_each_vector(columns, [&](std::int64_t c, std::int64_t n) HWY_ATTR {
      Vec sum = hn::Zero(kFloats);
      for (std::int64_t row = first; row < std::min(first + kRowsAtOnce, rows.end); ++row) {
        sum = hn::Add(sum, load_first(x + row * stride + c, n));
      }
      add_first(sum, sums + c, n);
    });
  }
}

}  // namespace
}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headwise::kernel {

HWY_EXPORT(multiply_block);
HWY_EXPORT(add_rows);

void run_block(const MatrixProduct& product, std::int64_t call, Range rows, Range columns) {
  HWY_DYNAMIC_DISPATCH(multiply_block)(product, call, rows, columns);
}

void run_row_sums(const float* x, std::int64_t stride, Range rows, std::int64_t columns,
                  float* sums) {
  HWY_DYNAMIC_DISPATCH(add_rows)(x, stride, rows, columns, sums);
}

}  // namespace headwise::kernel
#endif
