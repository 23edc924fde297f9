#include "ops/threads.h"

#include <ATen/Parallel.h>

#include <atomic>
#include <ctime>
#include <vector>

// From <omp.h>, which only a compiler with OpenMP has. It sets the count of the calling thread
// alone.
extern "C" void omp_set_num_threads(int threads) noexcept;

namespace headwise::ops {
namespace {

double seconds_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

/// The tasks that one thread has yet to do, on a cache line of their own.
struct alignas(64) Queue {
  std::atomic<std::int64_t> next;
  std::int64_t end = 0;
};

/// Each thread starts on the part of the batch that LibTorch's own operators give it, and so
/// finds it in its own cache. Masks make tasks unequal, so it then helps the others.
/// Returns the time that the tasks took on `clock`.
double run_in_team(std::int64_t threads, kernel::Range tasks, const kernel::Workers::Task& task,
                   clockid_t clock) {
  std::vector<Queue> queues(threads);
  for (std::int64_t thread = 0; thread < threads; ++thread) {
    const kernel::Range own = kernel::nth_part(thread, threads, tasks.size());
    queues[thread].next = tasks.begin + own.begin;
    queues[thread].end = tasks.begin + own.end;
  }
  std::atomic<double> worked = 0;
  at::parallel_for(0, threads, 1, [&](std::int64_t thread, std::int64_t /*end*/) {
    const double start = seconds_on(clock);
    for (std::int64_t turn = 0; turn < threads; ++turn) {
      Queue& queue = queues[(thread + turn) % threads];
      for (std::int64_t i = queue.next++; i < queue.end; i = queue.next++) {
        task(i);
      }
    }
    worked += seconds_on(clock) - start;
  });
  return worked;
}

void run_tasks(std::int64_t threads, std::int64_t count, const kernel::Workers::Task& task) {
  thread_local TeamRecord record;  // each calling thread has a team of its own
  const double called = seconds_on(CLOCK_MONOTONIC);
  const double alone_until = record.is_worth_calling(called) ? 0 : called + TeamRecord::kLongWork;
  kernel::Range left{0, count};
  while (!left.empty() &&
         (std::min(threads, left.size()) == 1 || seconds_on(CLOCK_MONOTONIC) < alone_until)) {
    task(left.begin++);
  }
  if (!left.empty()) {
    const double start = seconds_on(CLOCK_MONOTONIC);
    // Processor time costs a system call, and differs only for a thread that loses its core.
    const clockid_t clock = record.is_on_watch(start) ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC;
    const double worked = run_in_team(std::min(threads, left.size()), left, task, clock);
    const double end = seconds_on(CLOCK_MONOTONIC);
    record.add(end, end - start, worked);
  }
}

}  // namespace

kernel::Workers torch_workers() {
  const std::int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  return {threads, [threads](std::int64_t tasks, const kernel::Workers::Task& task) {
            run_tasks(threads, tasks, task);
          }};
}

OneThread::OneThread() : OneThread(0) {}

OneThread::OneThread(std::int64_t floats) : earlier_(at::get_num_threads()) {
  if (floats <= kernel::l2_floats()) {
    omp_set_num_threads(1);
  }
}

OneThread::~OneThread() { omp_set_num_threads(earlier_); }

}  // namespace headwise::ops
