#include "ops/cpu.h"

#include <sys/mman.h>

#include <memory>

namespace headwise::ops {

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
