// What the backward pass works out once for each query.
#pragma once

#include "kernel/cuda/dropout.h"

namespace headwise::kernel::cuda {

// Past the last query, the next two read that one. With no branch, their loads overlap.

HEADWISE_DEVICE Normalizer normalizer_of(const Arguments& arguments, int b, int h, int i) {
  const Problem& p = arguments.problem;
  return load_global(arguments.normalizers +
                     p.row_index(b, h, std::min(i, static_cast<int>(p.queries) - 1)));
}

/// The dot product of the output of query `i` and its gradient. The four lanes that share its row
/// work it out together.
template <Variant kVariant>
HEADWISE_DEVICE float delta_of(const Arguments& arguments, int b, int h, int i) {
  const Problem& p = arguments.problem;
  const int row = std::min(i, static_cast<int>(p.queries) - 1);
  float delta = 0;
  unrolled<kVariant.width / (4 * kChunk)>([&](int round) {
    const int own = (4 * round + lane() % 4) * kChunk;
    const int column = own < static_cast<int>(p.value_width) ? own : 0;
    const Chunk out = load_chunk<kVariant.type>(row_in(arguments.out, b, h, row) + column);
    const Chunk grad = load_chunk<kVariant.type>(row_in(arguments.grad_out, b, h, row) + column);
    float sum = 0;
    unrolled<kChunk>([&](int c) { sum += out[c] * grad[c]; });
    delta += column == own ? sum : 0;
  });
  return sum_over_row(delta);
}

/// That query's terms. They also go to `scratch`, and its share of the sink's gradient to its
/// place.
template <Variant kVariant, Side kSide>
HEADWISE_DEVICE QueryTerms prepare_query(const Arguments& arguments,
                                         const WarpDropout<kVariant, kSide>& dropout, int b, int h,
                                         int i, Normalizer normalizer, float delta) {
  const Problem& p = arguments.problem;
  if (i >= p.queries) {
    return {};
  }
  const std::int64_t index = p.row_index(b, h, i);
  const auto [max, sum] = normalizer;
  if (arguments.grad_lse != nullptr) {
    delta -= load_global(arguments.grad_lse + index);
  }
  const QueryTerms terms{max, sum == 0 ? INFINITY : log2f(sum), delta / dropout.kept_scale(),
                         dropout.is_on() ? dropout.query_code(index) : 0};
  if (lane() % 4 == 0) {
    store_global(arguments.scratch + index, terms);
    if (kVariant.takes_all() && arguments.grad_sinks != nullptr) {
      const float bits = bits_above<kVariant>(p, load_global(p.sinks + h), max);
      store_global(arguments.grad_sinks + index, -power_of_two(bits - terms.log_sum) * delta);
    }
  }
  return terms;
}

}  // namespace headwise::kernel::cuda
