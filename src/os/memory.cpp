#include "os/memory.h"

#include <c10/util/Exception.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <memory>

namespace headwise::os {
namespace {

double status_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field) {
  }
  double kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

double memory_limit() {
  double limit =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  for (const char* file :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (double bytes = 0; std::ifstream(file) >> bytes) {
      limit = std::min(limit, bytes);
    }
  }
  // The libraries alone take gigabytes of these.
  for (const auto& [resource, used] : {std::pair{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}}) {
    rlimit allowed{};
    getrlimit(resource, &allowed);
    limit = std::min(limit, static_cast<double>(allowed.rlim_cur) - status_bytes(used));
  }
  return limit;
}

}  // namespace

void check_fits_in_memory(double bytes, const std::string& what, const std::string& advice) {
  const double limit = memory_limit();
  TORCH_CHECK(bytes <= limit, what, " needs about ", std::fixed, std::setprecision(1), bytes / 1e9,
              " GB of memory, but there are only ", limit / 1e9, " GB", advice);
}

double peak_resident_bytes(const std::function<void()>& work) {
  malloc_trim(0);  // or the work would reuse freed pages that still count as resident
  TORCH_CHECK(std::ofstream("/proc/self/clear_refs") << '5' << std::flush,
              "cannot measure memory: /proc/self/clear_refs is not writable");
  const double before = status_bytes("VmRSS:");
  work();
  return std::max(status_bytes("VmHWM:") - before, 0.0);
}

void prefer_huge_pages(void* start, std::size_t bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  if (bytes >= 4 * kHugePage && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // only advice, so it may fail
  }
}

void keep_freed_memory() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // the most that glibc allows
  mallopt(M_TRIM_THRESHOLD, INT32_MAX);
  mallopt(M_MXFAST, 0);  // or each large allocation first merges all the small free ones
}

}  // namespace headwise::os
