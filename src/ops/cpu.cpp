#include "ops/cpu.h"

#include <ATen/Parallel.h>
#include <sys/mman.h>

#include <atomic>
#include <memory>
#include <vector>

namespace headwise::ops {
namespace {

/// The tasks that one thread has yet to do, on a cache line of their own.
struct alignas(64) Queue {
  std::atomic<std::int64_t> next;
  std::int64_t end = 0;
};

/// Each thread starts on the part of the batch that LibTorch's own operators give it, and so
/// finds it in its own cache. Masks make tasks unequal, so it then helps the others.
void run_tasks(std::int64_t threads, std::int64_t tasks, const kernel::Workers::Task& task) {
  std::vector<Queue> queues(threads);
  for (std::int64_t thread = 0; thread < threads; ++thread) {
    queues[thread].next = tasks * thread / threads;
    queues[thread].end = tasks * (thread + 1) / threads;
  }
  at::parallel_for(0, threads, 1, [&](std::int64_t thread, std::int64_t /*end*/) {
    for (std::int64_t turn = 0; turn < threads; ++turn) {
      Queue& queue = queues[(thread + turn) % threads];
      for (std::int64_t i = queue.next++; i < queue.end; i = queue.next++) {
        task(i);
      }
    }
  });
}

}  // namespace

kernel::Workers torch_workers() {
  const std::int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  return {threads, [threads](std::int64_t tasks, const kernel::Workers::Task& task) {
            run_tasks(std::min(threads, tasks), tasks, task);
          }};
}

at::Tensor on_huge_pages(at::Tensor fresh) {
  constexpr std::size_t kHugePage = 2 << 20;
  if (!fresh.is_cpu()) {
    return fresh;
  }
  void* start = fresh.data_ptr();
  std::size_t bytes = fresh.nbytes();
  if (bytes >= 4 * kHugePage && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // only advice, so it may fail
  }
  return fresh;
}

}  // namespace headwise::ops
