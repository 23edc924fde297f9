// Cuts a product into tasks: by its rows, by blocks of its result, or along its depth.
#include <algorithm>
#include <atomic>

#include "kernel/cpu/product/blocks.h"
#include "kernel/cpu/product/product.h"
#include "kernel/cpu/simd/buffer.h"

namespace headwise::kernel {
namespace {

std::int64_t new_call() {
  static std::atomic<std::int64_t> calls = 0;
  return ++calls;
}

/// Each task takes some rows against all of B, which a thread packs once. The tasks can then be
/// small, so a slow thread holds up the others little.
void multiply_by_rows(const MatrixProduct& product, std::int64_t tasks, const Workers& workers) {
  constexpr std::int64_t kRowStep = 24;  // whole register tiles on any target
  const std::int64_t steps = divide_up(product.rows, kRowStep);
  const std::int64_t call = new_call();
  tasks = std::min(tasks, steps);
  workers.run(tasks, [&](std::int64_t task) {
    const Range part = nth_part(task, tasks, steps);
    const Range rows{part.begin * kRowStep, std::min(part.end * kRowStep, product.rows)};
    run_block(product, call, rows, {0, product.columns});
  });
}

/// A block's part of B is packed, and stays in the L2 cache. More blocks are made, until each of
/// the `wanted` workers has as many, by cutting whichever side is longer.
void multiply_by_blocks(const MatrixProduct& product, std::int64_t wanted, const Workers& workers) {
  const std::int64_t strips = divide_up(product.columns, kColumnStep);
  const std::int64_t strip_floats = kColumnStep * std::min(product.depth, kProductDepth);
  std::int64_t across =
      divide_up(strips, std::max<std::int64_t>(l2_floats() / 2 / strip_floats, 1));
  std::int64_t down = 1;
  while (down * across % wanted != 0 && down * across < kTasksPerWorker * wanted) {
    const bool wide = product.columns / across > product.rows / down && across < strips;
    ++(wide ? across : down);
  }
  const std::int64_t call = new_call();
  workers.run(down * across, [&](std::int64_t task) {
    const Range rows = nth_part(task / across, down, product.rows);
    const Range part = nth_part(task % across, across, strips);
    const Range columns{part.begin * kColumnStep,
                        std::min(part.end * kColumnStep, product.columns)};
    if (!rows.empty()) {
      run_block(product, call, rows, columns);
    }
  });
}

/// For a small weight's gradient, whose depth counts the tokens. Each task sums over its own
/// tokens, which its thread has in the cache, and the sums are then added in order.
void multiply_by_depth(const MatrixProduct& product, std::int64_t parts, const Workers& workers) {
  thread_local Buffer<float> buffer;
  const std::int64_t size = product.rows * product.columns;
  const std::int64_t stride = round_up(size, 16);  // whole cache lines
  float* sums = buffer.reserve((parts - 1) * stride);
  workers.run(parts, [&](std::int64_t index) {
    const Range depth = nth_part(index, parts, product.depth);
    MatrixProduct part{product.rows, product.columns, depth.size(), product.a,
                       product.b,    product.bias,    product.c,    product.addend};
    part.a.data += depth.begin * (part.a.transposed ? part.a.stride : 1);
    part.b.data += depth.begin * (part.b.transposed ? 1 : part.b.stride);
    if (index > 0) {
      part.bias = part.addend = nullptr;
      part.c = sums + (index - 1) * stride;
    }
    run_block(part, new_call(), {0, part.rows}, {0, part.columns});
  });
  share_rows(size, parts, workers, [&](Range elements) {
    run_row_sums(sums + elements.begin, stride, {0, parts - 1}, elements.size(),
                 product.c + elements.begin);
    if (product.finish) {
      product.finish(elements);
    }
  });
}

}  // namespace

void multiply(const MatrixProduct& product, const Workers& workers) {
  constexpr std::int64_t kLeastWork = 1 << 17;  // less does not pay for waking a thread
  const std::int64_t size = product.rows * product.columns;
  const std::int64_t tasks =
      std::clamp<std::int64_t>(size * product.depth / kLeastWork, 1,
                               workers.count == 1 ? 1 : kTasksPerWorker * workers.count);
  const std::int64_t wanted = std::min(tasks, workers.count);

  const std::int64_t most_parts = std::min(
      {tasks, product.depth / (kProductDepth / 2), workers.count * l2_floats() / 4 / size});
  if (wanted > 1 && most_parts >= wanted && product.depth > product.rows + product.columns) {
    multiply_by_depth(product, most_parts / wanted * wanted, workers);
  } else if (!product.a.transposed && packs_at_once(product.depth, product.columns) &&
             product.rows >= product.columns / 4) {
    multiply_by_rows(product, tasks, workers);
  } else {
    multiply_by_blocks(product, wanted, workers);
  }
}

void sum_rows(const float* x, std::int64_t rows, std::int64_t width, float* sums,
              const Workers& workers) {
  const auto add = [&](Range part, float* own) { run_row_sums(x, width, part, width, own); };
  std::ranges::copy(sum_over_rows(rows, width, width, workers, add), sums);
}

}  // namespace headwise::kernel
