// Dropout, the residual sum, the norm and the cast to 16 bits, with a row in a warp's registers.
// These wait for memory, so each starts all of a row's loads before it uses any.
#pragma once

#include <cmath>

#include "kernel/cuda/layers/token_kernel.h"

namespace headwise::kernel::cuda {

/// A lane's share of each row is `kParts` runs of `kRun` elements, a warp's width apart.
template <Element kType, int kParts>
class NormKernel : public TokenKernel {
 public:
  static constexpr int kRun = 4;
  static constexpr int kWidest = kParts * kLanes * kRun;
  static constexpr int kBlocksAtOnce = kParts <= 3 ? 4 : 2;
  static constexpr int kSharedBytes = kWidest * sizeof(std::uint32_t);  // the columns' codes

  static HEADWISE_DEVICE void run(const NormForward& pass) {
    const Dropout pattern = prepare_dropout(pass);
    for_each_row(pass, [&](std::int64_t row) {
      Share x = load(pass, pass.x, row);
      if (pass.term != nullptr) {
        const Share term = dropped(pattern, load(pass, pass.term, row), row);
        for_each([&](int n, int c) { x[n].at[c] += term[n].at[c]; });
      } else {
        x = dropped(pattern, x, row);
      }
      store(pass, pass.sum, row, x);
      const float mean = pass.centers ? mean_of(pass, [&](int n, int c) { return x[n].at[c]; }) : 0;
      for_each([&](int n, int c) { x[n].at[c] -= mean; });
      const float variance = mean_of(pass, [&](int n, int c) { return x[n].at[c] * x[n].at[c]; });
      const float scale = 1 / sqrtf(variance + pass.epsilon);
      if (lane() == 0) {
        store_global(pass.moments + row, {mean, scale});
      }
      const Share weight = load(pass, pass.weight, 0);
      Share normed = load(pass, pass.bias, 0);
      for_each([&](int n, int c) { normed[n].at[c] += x[n].at[c] * scale * weight[n].at[c]; });
      pass.normed_is_float ? store(pass, static_cast<float*>(pass.normed), row, normed)
                           : store(pass, static_cast<std::uint16_t*>(pass.normed), row, normed);
    });
  }

 protected:
  template <class T>
  using Runs = std::array<Packet<T, kRun>, kParts>;
  using Share = Runs<float>;

  static HEADWISE_DEVICE int first_column(int n) { return (n * kLanes + lane()) * kRun; }

  template <class Body>
  static HEADWISE_DEVICE void for_each(const Body& body) {
    unrolled<kParts>([&](int n) { unrolled<kRun>([&](int c) { body(n, c); }); });
  }

  /// Zeros past the row's end, and where `x` is null.
  template <class T>
  static HEADWISE_DEVICE Share load(const ResidualNorm& pass, const T* x, std::int64_t row) {
    Runs<T> runs{};
    unrolled<kParts>([&](int n) {
      if (x != nullptr && first_column(n) < pass.width) {
        runs[n] = load_global(
            reinterpret_cast<const Packet<T, kRun>*>(x + row * pass.width + first_column(n)));
      }
    });
    if constexpr (std::is_same_v<T, float>) {
      return runs;
    } else {
      Share share;
      for_each([&](int n, int c) { share[n].at[c] = widen<kType>(runs[n].at[c]); });
      return share;
    }
  }

  /// Unless `x` is null.
  template <class T>
  static HEADWISE_DEVICE void store(const ResidualNorm& pass, T* x, std::int64_t row,
                                    const Share& share) {
    unrolled<kParts>([&](int n) {
      if (x == nullptr || first_column(n) >= pass.width) {
        return;
      }
      T* first = x + row * pass.width + first_column(n);
      if constexpr (const float* own = share[n].at; std::is_same_v<T, float>) {
        store_global(reinterpret_cast<Packet<float>*>(first), share[n]);
      } else {
        store_global(reinterpret_cast<Packet<std::uint32_t, 2>*>(first),
                     {{pack<kType>(own[0], own[1]), pack<kType>(own[2], own[3])}});
      }
    });
  }

  /// The pattern of kernel/dropout.h, where the keys are a row's columns. A code is dear, so the
  /// block works theirs out once, into shared memory.
  static HEADWISE_DEVICE Dropout prepare_dropout(const ResidualNorm& pass) {
    Dropout pattern = pass.dropout;
    if (pattern) {
      pattern.seed = load_global(pass.seed);
      for (int column = thread_index(); column < kWidest; column += kThreads) {
        store_shared(column * int{sizeof(std::uint32_t)}, pattern.key_code(column));
      }
      barrier();
    }
    return pattern;
  }

  static HEADWISE_DEVICE Share dropped(const Dropout& pattern, Share x, std::int64_t row) {
    if (pattern) {
      const std::uint32_t code = pattern.row_code(row);
      const float kept_scale = pattern.kept_scale();
      unrolled<kParts>([&](int n) {
        const auto codes =
            load_shared<Packet<std::uint32_t>>(first_column(n) * int{sizeof(std::uint32_t)});
        unrolled<kRun>(
            [&](int c) { x[n].at[c] *= pattern.drops(code, codes.at[c]) ? 0 : kept_scale; });
      });
    }
    return x;
  }

  /// Of `value(n, c)`, over the whole row.
  template <class Value>
  static HEADWISE_DEVICE float mean_of(const ResidualNorm& pass, const Value& value) {
    float sum = 0;
    for_each([&](int n, int c) { sum += first_column(n) < pass.width ? value(n, c) : 0; });
    return sum_of_lanes(sum) / static_cast<float>(pass.width);
  }
};

template <Element kType, int kParts>
class NormGradientKernel : public NormKernel<kType, kParts> {
  using Base = NormKernel<kType, kParts>;
  using Base::for_each;
  using Base::load;
  using Base::mean_of;
  using Base::store;
  using typename Base::Share;

 public:
  static constexpr int kBlocksAtOnce = kParts <= 4 ? 2 : 1;
  static constexpr int kSharedBytes = Base::kThreads * sizeof(Share);

  static HEADWISE_DEVICE void run(const NormBackward& pass) {
    const Dropout pattern = Base::prepare_dropout(pass);
    Share grad_weight{};
    Share grad_bias{};
    Base::for_each_row(pass, [&](std::int64_t row) {
      const Moments moments = load_global(pass.moments + row);
      Share unit = load(pass, pass.sum, row);  // normed, without the weight and the bias
      Share total = load(pass, pass.grad_sum, row);
      Share grad = pass.normed_is_float  // of `unit`
                       ? load(pass, static_cast<const float*>(pass.grad_normed), row)
                       : load(pass, static_cast<const std::uint16_t*>(pass.grad_normed), row);
      const Share weight = load(pass, pass.weight, 0);
      for_each([&](int n, int c) {
        unit[n].at[c] = (unit[n].at[c] - moments.mean) * moments.scale;
        grad_weight[n].at[c] += grad[n].at[c] * unit[n].at[c];
        grad_bias[n].at[c] += grad[n].at[c];
        grad[n].at[c] *= weight[n].at[c];
      });
      const float shift =
          pass.centers ? mean_of(pass, [&](int n, int c) { return grad[n].at[c]; }) : 0;
      const float along =
          mean_of(pass, [&](int n, int c) { return grad[n].at[c] * unit[n].at[c]; });
      for_each([&](int n, int c) {
        total[n].at[c] += moments.scale * (grad[n].at[c] - shift - along * unit[n].at[c]);
      });
      if (pass.grad_term != nullptr) {
        store(pass, pass.grad_x, row, total);
        store(pass, pass.grad_term, row, Base::dropped(pattern, total, row));
      } else {
        store(pass, pass.grad_x, row, Base::dropped(pattern, total, row));
      }
    });
    store_sum_of_warps(pass, grad_weight, 0);
    if (pass.has_bias) {
      store_sum_of_warps(pass, grad_bias, 1);
    }
  }

 private:
  /// In a fixed order, so that it repeats bit for bit.
  static HEADWISE_DEVICE void store_sum_of_warps(const NormBackward& pass, const Share& share,
                                                 std::int64_t which) {
    const auto offset = [](int of_warp, int column) {
      return (of_warp * Base::kWidest + column) * int{sizeof(float)};
    };
    barrier();  // all warps are done with what shared memory held
    unrolled<kParts>([&](int n) { store_shared(offset(warp(), Base::first_column(n)), share[n]); });
    barrier();
    for (int column = thread_index(); column < pass.width; column += Base::kThreads) {
      float sum = 0;
      unrolled<Base::kWarps>([&](int other) { sum += load_shared<float>(offset(other, column)); });
      store_global(
          pass.grad_weights + (which * pass.width + column) * pass.blocks() + block_index(), sum);
    }
  }
};

}  // namespace headwise::kernel::cuda
