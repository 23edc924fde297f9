// Which row of a GPU's profile speaks for an attention call.
#include "ops/attention/backends/backends.h"
#include "ops/node.h"
#include "ops/profile.h"

namespace headwise::ops {
namespace {

/// The first kind that covers the call; `kCallKinds.size()` if none does.
CallKind kind_of(const Call& call) {
  using enum Feature;
  constexpr std::array<Features, kCallKinds.size()> kCovered{
      {{},
       {},
       {Dropout},
       {Dropout, KeyMask},
       {Dropout, KeyMask, Segments, QuerySegments, KeyRanges},
       {Dropout, KeyMask, Segments, QuerySegments, KeyRanges, Mask, Bias, RelativeBias, Alibi},
       {Dropout, KeyMask, Segments, QuerySegments, KeyRanges, Mask, Bias, RelativeBias, Alibi,
        Softcap, Sinks, Lse}}};
  const auto* kind = std::find_if(kCovered.begin() + (call.hides_behind() ? 1 : 0), kCovered.end(),
                                  [&](Features each) { return call.features.are_within(each); });
  return static_cast<CallKind>(kind - kCovered.begin());
}

/// Of the width that the kernel computes in, and of the nearest length by ratio.
ProfileCell cell_of(const Call& call) {
  const std::int64_t width = std::max(call.k.size(3), call.v.defined() ? call.v.size(3) : 0);
  const auto distance = [&](std::int64_t length) {
    return std::abs(std::log(static_cast<double>(call.keys()) / static_cast<double>(length)));
  };
  return {kind_of(call), *std::ranges::lower_bound(kProfiledWidths, width),
          std::ranges::min(kProfiledLengths, {}, distance)};
}

/// A forward pass that is computed again for its gradients must run on the same backend, or it
/// would drop other weights and save other results.
bool may_need_gradients(const Call& call) {
  return call.is_compiled || call.dropout > 0 || records_gradients(call.trainables());
}

}  // namespace

Refusal why_profile_declines(const Call& call, bool named) {
  const std::shared_ptr<const Profile> profile = profile_of(call.q.device());
  if (profile && !profile->fault.empty()) {
    return "failed the check of headwise tune, by this GPU's profile: " + profile->fault;
  }
  if (named) {
    return std::nullopt;
  }
  if (!profile) {
    return "has no profile for this GPU from headwise tune, so it runs only when named";
  }
  // The kernel does not split the keys, so the few queries of decoding would leave a GPU idle.
  const bool is_decoding = call.queries() * 8 <= call.keys();
  const auto row = std::ranges::find(profile->rows, cell_of(call), &ProfileRow::cell);
  if (is_decoding || row == profile->rows.end()) {
    return "is not timed on such calls in this GPU's profile, so it runs only when named";
  }
  if (!(may_need_gradients(call) ? row->both : row->forward).flash_wins()) {
    return "is the slower on such calls by this GPU's profile, so it runs only when named";
  }
  return std::nullopt;
}

}  // namespace headwise::ops
