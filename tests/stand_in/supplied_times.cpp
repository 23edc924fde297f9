// The emulator's times mean nothing, so the program on the stand-in gets its own from the tests.
#include <c10/util/env.h>

#include "bench/layer_tuning.h"
#include "bench/tuning.h"

namespace {

/// Ours take half as long on the kinds that HEADWISE_STAND_IN_KERNEL_WINS lists, and else twice.
double milliseconds_of(std::string_view kind) {
  const std::string kinds = c10::utils::get_env("HEADWISE_STAND_IN_KERNEL_WINS").value_or("");
  return kinds == "all" || kinds.find(kind) != std::string::npos ? 0.5 : 2;
}

}  // namespace

headwise::ops::LayerRow headwise::bench::time_layer(ops::GpuLayer layer, at::Device /*device*/) {
  return {layer, milliseconds_of(ops::LayerRow{layer}.name()), 1};
}

headwise::ops::ProfileRow headwise::bench::time_row(const ops::ProfileCell& cell,
                                                    at::Device /*device*/) {
  const ops::Milliseconds times{.flash = milliseconds_of(cell.kind_name()), .torch = 1};
  return {cell, times, times};
}
