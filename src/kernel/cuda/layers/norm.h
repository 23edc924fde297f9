// Dropout, the residual sum, the norm and the cast to 16 bits, with a row in a warp's registers.
#pragma once

#include <cmath>

#include "kernel/cuda/layers/token_kernel.h"

namespace headwise::kernel::cuda {

/// A lane's share of each row is `kChunks` chunks, a warp's width apart.
template <Element kType, int kChunks>
class NormKernel : public TokenKernel {
 public:
  using Share = std::array<Chunk, kChunks>;

  static HEADWISE_DEVICE void run(const NormForward& pass) {
    const RowDropout dropout(pass);
    for_each_row(pass, [&](std::int64_t row) {
      const std::int64_t start = row * pass.width;
      Share x{};
      for_each_chunk(pass, [&](int n, int column) {
        x[n] = load_chunk(pass.x + start + column);
        if (pass.term != nullptr) {
          const Chunk term = dropout(load_chunk<kType>(pass.term + start + column), row, n);
          unrolled<kChunk>([&](int c) { x[n][c] += term[c]; });
        } else {
          x[n] = dropout(x[n], row, n);
        }
        if (pass.sum != nullptr) {
          store_chunk(pass.sum + start + column, x[n]);
        }
      });
      const float mean = pass.centers ? mean_of(pass, [&](int n, int c) { return x[n][c]; }) : 0;
      const float variance =
          mean_of(pass, [&](int n, int c) { return (x[n][c] - mean) * (x[n][c] - mean); });
      const float scale = 1 / sqrtf(variance + pass.epsilon);
      if (lane() == 0) {
        store_global(pass.moments + row, {mean, scale});
      }
      for_each_chunk(pass, [&](int n, int column) {
        const Chunk weight = load_chunk(pass.weight + column);
        Chunk normed = pass.bias != nullptr ? load_chunk(pass.bias + column) : Chunk{};
        unrolled<kChunk>([&](int c) { normed[c] += (x[n][c] - mean) * scale * weight[c]; });
        pass.normed_is_float
            ? store_chunk(static_cast<float*>(pass.normed) + start + column, normed)
            : store_chunk<kType>(static_cast<std::uint16_t*>(pass.normed) + start + column, normed);
      });
    });
  }

 protected:
  /// The pattern of kernel/dropout.h, where the keys are a row's columns.
  class RowDropout {
   public:
    explicit HEADWISE_DEVICE RowDropout(const ResidualNorm& pass) : pattern_(pass.dropout) {
      if (pattern_) {
        pattern_.seed = load_global(pass.seed);
        for_each_chunk(pass, [&](int n, int column) {
          unrolled<kChunk>([&](int c) { codes_[n][c] = pattern_.key_code(column + c); });
        });
      }
    }

    HEADWISE_DEVICE Chunk operator()(Chunk x, std::int64_t row, int n) const {
      if (pattern_) {
        const std::uint32_t code = pattern_.row_code(row);
        unrolled<kChunk>(
            [&](int c) { x[c] *= pattern_.drops(code, codes_[n][c]) ? 0 : kept_scale_; });
      }
      return x;
    }

   private:
    Dropout pattern_;
    float kept_scale_ = pattern_.kept_scale();
    std::uint32_t codes_[kChunks][kChunk]{};
  };

  /// Calls `body(n, column)` for each of the lane's chunks that lies inside the row.
  template <class Body>
  static HEADWISE_DEVICE void for_each_chunk(const ResidualNorm& pass, const Body& body) {
    unrolled<kChunks>([&](int n) {
      if (const int column = (n * kLanes + lane()) * kChunk; column < pass.width) {
        body(n, column);
      }
    });
  }

  /// Of `value(n, c)`, over the whole row.
  template <class Value>
  static HEADWISE_DEVICE float mean_of(const ResidualNorm& pass, const Value& value) {
    float sum = 0;
    for_each_chunk(
        pass, [&](int n, int /*column*/) { unrolled<kChunk>([&](int c) { sum += value(n, c); }); });
    return sum_of_lanes(sum) / static_cast<float>(pass.width);
  }
};

template <Element kType, int kChunks>
class NormGradientKernel : public NormKernel<kType, kChunks> {
  using Base = NormKernel<kType, kChunks>;
  using Base::for_each_chunk;
  using Base::mean_of;
  using typename Base::Share;

 public:
  static constexpr int kSharedBytes = Base::kThreads * sizeof(Share);

  static HEADWISE_DEVICE void run(const NormBackward& pass) {
    const typename Base::RowDropout dropout(pass);
    Share grad_weight{};
    Share grad_bias{};
    Base::for_each_row(pass, [&](std::int64_t row) {
      const std::int64_t start = row * pass.width;
      const Moments moments = load_global(pass.moments + row);
      Share unit{};  // normed, without the weight and the bias
      Share grad{};  // of that
      for_each_chunk(pass, [&](int n, int column) {
        const Chunk sum = load_chunk(pass.sum + start + column);
        const Chunk weight = load_chunk(pass.weight + column);
        const Chunk given =
            pass.normed_is_float
                ? load_chunk(static_cast<const float*>(pass.grad_normed) + start + column)
                : load_chunk<kType>(static_cast<const std::uint16_t*>(pass.grad_normed) + start +
                                    column);
        unrolled<kChunk>([&](int c) {
          unit[n][c] = (sum[c] - moments.mean) * moments.scale;
          grad[n][c] = given[c] * weight[c];
          grad_weight[n][c] += given[c] * unit[n][c];
          grad_bias[n][c] += given[c];
        });
      });
      const float shift =
          pass.centers ? mean_of(pass, [&](int n, int c) { return grad[n][c]; }) : 0;
      const float along = mean_of(pass, [&](int n, int c) { return grad[n][c] * unit[n][c]; });
      for_each_chunk(pass, [&](int n, int column) {
        Chunk total =
            pass.grad_sum != nullptr ? load_chunk(pass.grad_sum + start + column) : Chunk{};
        unrolled<kChunk>(
            [&](int c) { total[c] += moments.scale * (grad[n][c] - shift - along * unit[n][c]); });
        const Chunk dropped = dropout(total, row, n);
        store_chunk(pass.grad_x + start + column, pass.grad_term != nullptr ? total : dropped);
        if (pass.grad_term != nullptr) {
          store_chunk<kType>(pass.grad_term + start + column, dropped);
        }
      });
    });
    float* own =
        pass.grad_weights + std::int64_t{block_index()} * (pass.has_bias ? 2 : 1) * pass.width;
    store_sum_of_warps(pass, grad_weight, own);
    if (pass.has_bias) {
      barrier();
      store_sum_of_warps(pass, grad_bias, own + pass.width);
    }
  }

 private:
  /// In a fixed order, so that it repeats bit for bit.
  static HEADWISE_DEVICE void store_sum_of_warps(const NormBackward& pass, const Share& share,
                                                 float* sums) {
    constexpr int kRowBytes = kLanes * sizeof(Share);
    // The c-th elements of all chunks lie side by side, and so in different banks.
    const auto offset = [](int of_warp, int chunk, int c) {
      return of_warp * kRowBytes + (c * kChunks * kLanes + chunk) * int{sizeof(float)};
    };
    for_each_chunk(pass, [&](int n, int column) {
      unrolled<kChunk>(
          [&](int c) { store_shared(offset(warp(), column / kChunk, c), share[n][c]); });
    });
    barrier();
    static_assert(Base::kWarps == kChunk);  // each warp sums one element of every chunk
    for_each_chunk(pass, [&](int /*n*/, int column) {
      float sum = 0;
      unrolled<Base::kWarps>(
          [&](int other) { sum += load_shared<float>(offset(other, column / kChunk, warp())); });
      store_global(sums + column + warp(), sum);
    });
  }
};

}  // namespace headwise::kernel::cuda
