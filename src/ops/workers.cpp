#include "ops/workers.h"

#include <ATen/Parallel.h>

#include <atomic>

namespace headwise::ops {

kernel::Workers torch_workers() {
  const std::int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  return {threads, [threads](std::int64_t tasks, const kernel::Workers::Task& task) {
            // Masks make tasks unequal, so each thread takes the next one when it is free.
            std::atomic<std::int64_t> next{0};
            at::parallel_for(0, std::min(threads, tasks), 1, [&](std::int64_t, std::int64_t) {
              for (std::int64_t i = next++; i < tasks; i = next++) {
                task(i);
              }
            });
          }};
}

}  // namespace headwise::ops
