// What a call uses beside q, k, v, its scale and its band of keys. Each fast path names the
// features that it takes, so a new one stays on the general path until it is written for the
// others.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace headwise::kernel {

enum class Feature : std::uint8_t {
  Mask,
  KeyMask,
  Segments,
  QuerySegments,
  KeyRanges,
  Bias,
  RelativeBias,
  Alibi,
  Softcap,
  Sinks,
  Dropout,
  Lse,  // the log-sum-exp is a result too
};

class Features {
 public:
  constexpr Features(std::initializer_list<Feature> features = {}) {
    for (const Feature feature : features) {
      add(feature);
    }
  }

  constexpr void add(Feature feature) { bits_ |= 1U << static_cast<int>(feature); }
  constexpr bool has(Feature feature) const { return Features{feature}.are_within(*this); }
  constexpr bool are_within(Features others) const { return (bits_ & ~others.bits_) == 0; }

 private:
  std::uint32_t bits_ = 0;
};

/// What a `Problem` can describe, and so what both of headwise's kernels take.
constexpr Features kKernelFeatures{Feature::Mask,          Feature::KeyMask,   Feature::Segments,
                                   Feature::QuerySegments, Feature::KeyRanges, Feature::Bias,
                                   Feature::RelativeBias,  Feature::Alibi,     Feature::Softcap,
                                   Feature::Sinks,         Feature::Dropout,   Feature::Lse};

}  // namespace headwise::kernel
