#include "train/memory.h"

#include <c10/util/Exception.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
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
  rlimit address_space{};
  getrlimit(RLIMIT_AS, &address_space);
  return std::min(limit, static_cast<double>(address_space.rlim_cur));
}

}  // namespace

void check_fits_in_memory(double bytes, const std::string& what, const std::string& advice) {
  const double limit = memory_limit();
  TORCH_CHECK(bytes <= limit, what, " needs about ", std::fixed, std::setprecision(1), bytes / 1e9,
              " GB of memory, but there are only ", limit / 1e9, " GB", advice);
}

}  // namespace headwise::train
