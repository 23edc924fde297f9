// The emulator's times mean nothing, so the program on the stand-in gets its own from the tests.
#include <c10/util/env.h>

#include "bench/tuning.h"

/// The kernel wins the kinds of call that HEADWISE_STAND_IN_KERNEL_WINS lists, and no others.
headwise::ops::ProfileRow headwise::bench::time_row(const ops::ProfileCell& cell,
                                                    at::Device /*device*/) {
  const std::string kinds = c10::utils::get_env("HEADWISE_STAND_IN_KERNEL_WINS").value_or("");
  const bool wins = kinds == "all" || kinds.find(cell.kind_name()) != std::string::npos;
  const ops::Milliseconds times{.flash = wins ? 0.5 : 2, .torch = 1};
  return {cell, times, times};
}
