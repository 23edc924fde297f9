// What the CPU kernels know of the machine: its threads, cache and instruction set.
#pragma once

#include <cstdint>
#include <functional>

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

/// The floats that fill the L2 cache, which is taken as 512 KiB where it is unknown.
std::int64_t l2_floats();

/// The instruction set in use, such as "AVX2".
const char* simd_target();

/// Runs `rounds` rounds of independent multiply-adds and returns the operations done:
/// timed, this is the ceiling that benchmarks compare with.
double saturate_multiply_add(std::int64_t rounds);

}  // namespace headwise::kernel
