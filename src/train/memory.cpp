#include "train/memory.h"

#include <c10/util/Exception.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iomanip>

namespace headwise::train {
namespace {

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
  std::array<double, 6> pages{};
  std::ifstream statistics("/proc/self/statm");
  std::ranges::for_each(pages, [&](double& count) { statistics >> count; });
  for (const auto& [resource, used] : {std::pair{RLIMIT_AS, pages[0]}, {RLIMIT_DATA, pages[5]}}) {
    rlimit allowed{};
    getrlimit(resource, &allowed);
    limit = std::min(limit, static_cast<double>(allowed.rlim_cur) -
                                used * static_cast<double>(sysconf(_SC_PAGESIZE)));
  }
  return limit;
}

}  // namespace

void check_fits_in_memory(double bytes, const std::string& what, const std::string& advice) {
  const double limit = memory_limit();
  TORCH_CHECK(bytes <= limit, what, " needs about ", std::fixed, std::setprecision(1), bytes / 1e9,
              " GB of memory, but there are only ", limit / 1e9, " GB", advice);
}

}  // namespace headwise::train
