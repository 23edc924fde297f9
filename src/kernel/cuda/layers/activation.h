// The activations for which LibTorch would take several passes.
#pragma once

#include <numbers>

#include "kernel/cuda/layers/token_kernel.h"

namespace headwise::kernel::cuda {

template <Element kType>
struct ActivationKernel : TokenKernel {
  static HEADWISE_DEVICE void run(const Activation& pass) {
    for_each_row(pass, [&](std::int64_t row) {
      for (int column = lane() * kChunk; column < pass.width; column += kLanes * kChunk) {
        pass.is_gated ? swiglu(pass, row * pass.width, column)
                      : squared_relu(pass, row * pass.width + column);
      }
    });
  }

 private:
  static HEADWISE_DEVICE void squared_relu(const Activation& pass, std::int64_t index) {
    Chunk x = load_chunk<kType>(pass.x + index);
    const bool is_backward = pass.grad != nullptr;
    const Chunk other = is_backward ? load_chunk<kType>(pass.grad + index) : x;
    unrolled<kChunk>(
        [&](int c) { x[c] = x[c] <= 0 ? 0 : (is_backward ? 2 : 1) * x[c] * other[c]; });
    store_chunk<kType>(pass.out + index, x);
  }

  /// `start` is that of the row of the result.
  static HEADWISE_DEVICE void swiglu(const Activation& pass, std::int64_t start, int column) {
    const std::int64_t of_gate = 2 * start + column;
    Chunk gate = load_chunk<kType>(pass.x + of_gate);
    Chunk value = load_chunk<kType>(pass.x + of_gate + pass.width);
    const auto sigmoid = [](float x) {
      return 1 / (1 + power_of_two(-x * std::numbers::log2e_v<float>));
    };
    if (pass.grad == nullptr) {
      unrolled<kChunk>([&](int c) { value[c] *= gate[c] * sigmoid(gate[c]); });
      store_chunk<kType>(pass.out + start + column, value);
      return;
    }
    const Chunk grad = load_chunk<kType>(pass.grad + start + column);
    unrolled<kChunk>([&](int c) {
      const float open = sigmoid(gate[c]);
      const float silu = gate[c] * open;
      gate[c] = grad[c] * value[c] * (open + silu * (1 - open));
      value[c] = grad[c] * silu;
    });
    store_chunk<kType>(pass.out + of_gate, gate);
    store_chunk<kType>(pass.out + of_gate + pass.width, value);
  }
};

}  // namespace headwise::kernel::cuda
