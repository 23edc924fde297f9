// The norm and the rotary positions of queries and keys, where their projection left them.
#pragma once

#include <cmath>

#include "kernel/cuda/layers/token_kernel.h"

namespace headwise::kernel::cuda {

/// A lane takes the same chunk of each half of a head, so it has both features of any pair.
template <Element kType>
struct QueriesAndKeysKernel : TokenKernel {
  static HEADWISE_DEVICE void run(const QueriesAndKeys& pass) {
    const int half = pass.width / 2;
    int lanes = 1;  // that share a head
    while (lanes * kChunk < half) {
      lanes *= 2;
    }
    const int column = lane() % lanes * kChunk;
    const int heads = pass.out == pass.in ? pass.turned_heads : pass.heads;
    for_each_row(pass, [&](std::int64_t row) {
      Halves angles{};
      if (pass.angles != nullptr && column < half) {
        const float* own = pass.angles + row % pass.angle_rows * pass.width + column;
        angles = {load_chunk(own), load_chunk(own + half)};
      }
      for (int first = 0; first < heads; first += kLanes / lanes) {
        const int head = first + lane() / lanes;
        const bool exists = head < heads && column < half;
        const std::int64_t index = (row * pass.heads + head) * pass.width + column;
        const auto load = [&](const std::uint16_t* x) {
          return exists && x != nullptr
                     ? Halves{load_chunk<kType>(x + index), load_chunk<kType>(x + index + half)}
                     : Halves{};
        };
        const Halves in = load(pass.in);
        const Halves turned = turn(pass, in, load(pass.x), angles, lanes);
        if (exists) {
          const Halves out = head < pass.turned_heads ? turned : in;
          store_chunk<kType>(pass.out + index, out[0]);
          store_chunk<kType>(pass.out + index + half, out[1]);
        }
      }
    });
  }

 private:
  using Halves = std::array<Chunk, 2>;

  template <class Body>
  static HEADWISE_DEVICE void for_each(const Body& body) {
    unrolled<2>([&](int n) { unrolled<kChunk>([&](int c) { body(n, c); }); });
  }

  /// A rotation keeps a head's length, so the norm may come after it in both passes.
  static HEADWISE_DEVICE Halves turn(const QueriesAndKeys& pass, Halves y, const Halves& x,
                                     const Halves& angles, int lanes) {
    const auto rotate = [&](float& a, float& b, float cos, float sin) {
      const float signed_sin = pass.is_backward ? -sin : sin;
      const float new_a = a * cos - b * signed_sin;
      b = b * cos + a * signed_sin;
      a = new_a;
    };
    if (pass.angles != nullptr && pass.adjacent) {
      for_each([&](int n, int c) {
        if (c % 2 == 0) {
          rotate(y[n][c], y[n][c + 1], angles[n][c], angles[n][c + 1]);
        }
      });
    } else if (pass.angles != nullptr) {
      unrolled<kChunk>([&](int c) { rotate(y[0][c], y[1][c], angles[0][c], angles[1][c]); });
    }
    if (pass.epsilon == 0) {
      return y;
    }
    const auto mean_product = [&](const Halves& a, const Halves& b) {
      float sum = 0;
      for_each([&](int n, int c) { sum += a[n][c] * b[n][c]; });
      for (int distance = 1; distance < lanes; distance *= 2) {
        sum += from_lane(sum, lane() ^ distance);
      }
      return sum / static_cast<float>(pass.width);
    };
    const float square =
        (pass.is_backward ? mean_product(x, x) : mean_product(y, y)) + pass.epsilon;
    const float along = pass.is_backward ? mean_product(x, y) / square : 0;
    const float scale = 1 / sqrtf(square);
    for_each([&](int n, int c) { y[n][c] = (y[n][c] - along * x[n][c]) * scale; });
    return y;
  }
};

}  // namespace headwise::kernel::cuda
