#include "ops/attention/backends/backends.h"

#include <algorithm>

namespace headwise::ops {

const BackendEntry& entry_of(Backend backend) {
  const auto* found = std::ranges::find(kBackends, backend, &BackendEntry::backend);
  return kBackends.at(found - kBackends.begin());
}

BackendChoice choose(const Call& call, Backend asked) {
  BackendChoice choice{asked};
  if (asked != Backend::Auto) {
    const Refusal refusal = entry_of(asked).why_declines(call, /*named=*/true);
    TORCH_CHECK(!refusal, "headwise::attention: the ", entry_of(asked).name, " backend ",
                refusal.value_or(""));
    return choice;
  }
  for (const BackendEntry& entry : kBackends) {  // the last declines nothing
    choice.backend = entry.backend;
    const Refusal refusal = entry.why_declines(call, /*named=*/false);
    if (!refusal) {
      break;
    }
    choice.declined.push_back({entry.backend, *refusal});
  }
  return choice;
}

const BackendEntry& entry_to_run(const Call& call, Backend asked) {
  const Backend chosen = choose(call, asked).backend;
  const bool suits_kernels = call.v.defined() && call.q.numel() > 0 && call.k.numel() > 0;
  return entry_of(suits_kernels ? chosen : Backend::Reference);
}

}  // namespace headwise::ops
