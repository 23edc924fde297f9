// What the CPU kernels know of the machine: its threads, cache and instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "kernel/range.h"

namespace headwise::kernel {

/// The caller's threads. The kernel starts none of its own.
struct Workers {
  using Task = std::function<void(std::int64_t)>;

  /// Results repeat bit for bit for a given count, whichever thread takes which task.
  std::int64_t count = 1;
  /// Calls `task(0)` to `task(tasks - 1)`, in any order or at once, and waits for them.
  /// Neighbouring tasks use neighbouring memory, so each worker does best with a run of them.
  std::function<void(std::int64_t tasks, const Task& task)> run;
};

/// With this many tasks for each worker, the last one to finish keeps the others waiting little.
constexpr std::int64_t kTasksPerWorker = 8;

/// Into how many tasks to cut a pass over `floats` numbers.
inline std::int64_t tasks_for(std::int64_t floats, const Workers& workers) {
  constexpr std::int64_t kLeastFloats = 1 << 13;  // fewer do not pay for waking a thread
  return std::clamp<std::int64_t>(floats / kLeastFloats, 1, kTasksPerWorker * workers.count);
}

/// Calls `pass(range)` for runs of `rows` that have `width` numbers each.
template <class Pass>
void share_rows(std::int64_t rows, std::int64_t width, const Workers& workers, const Pass& pass) {
  const std::int64_t tasks = std::min(rows, tasks_for(rows * width, workers));
  workers.run(tasks, [&](std::int64_t task) { pass(nth_part(task, tasks, rows)); });
}

/// A pass that sums over rows takes this many at a time, in registers. That also rounds less.
constexpr std::int64_t kRowsAtOnce = 8;

/// As `share_rows`, for a `pass(range, sums)` that adds to `count` sums. Returns their totals.
template <class Pass>
std::vector<float> sum_over_rows(std::int64_t rows, std::int64_t width, std::int64_t count,
                                 const Workers& workers, const Pass& pass) {
  const std::int64_t tasks = std::min(rows, tasks_for(rows * width, workers));
  const std::int64_t stride = count + 16;  // each task has its own, a cache line from the next's
  std::vector<float> sums(tasks * stride);
  workers.run(tasks,
              [&](std::int64_t task) { pass(nth_part(task, tasks, rows), &sums[task * stride]); });
  for (std::int64_t task = 1; task < tasks; ++task) {
    std::transform(sums.begin(), sums.begin() + count, &sums[task * stride], sums.begin(),
                   std::plus());
  }
  sums.resize(count);
  return sums;
}

/// The floats that fill the L2 cache, which is taken as 512 KiB where it is unknown.
std::int64_t l2_floats();

/// The floats in a vector of the instruction set in use.
std::int64_t vector_lanes();

/// Whether attention multiplies bfloat16 as it is, with the instruction set in use.
bool has_bfloat16_products();

/// The instruction set in use, such as "AVX2".
const char* simd_target();

/// Runs `rounds` rounds of independent multiply-adds and returns the operations done:
/// timed, this is the ceiling that benchmarks compare with. `in_pairs` needs those bfloat16
/// products.
double saturate_multiply_add(std::int64_t rounds, bool in_pairs = false);

/// Reads the whole vectors in `bytes`, and does next to nothing else: timed, this is the ceiling of
/// decoding.
std::uint32_t saturate_memory(const void* first, std::int64_t bytes);

}  // namespace headwise::kernel
