#pragma once

#include <unistd.h>

namespace headwise::os {

/// Of one core; 0 or less if the system does not say.
inline long l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  return 0;
#endif
}

}  // namespace headwise::os
