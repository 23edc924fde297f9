// What the package's operators share.
#pragma once

#include <torch/library.h>

#include "headwise/ops/layers/rotary.h"

namespace headwise::python {

using Maybe = const std::optional<at::Tensor>&;

inline at::Tensor or_undefined(Maybe x) { return x.value_or(at::Tensor()); }

inline std::optional<RotaryOptions> parse_rotary(std::optional<std::string_view> pairing,
                                                 double base, std::optional<std::int64_t> width,
                                                 std::optional<c10::ArrayRef<double>> frequencies) {
  if (!pairing) {
    return std::nullopt;
  }
  TORCH_CHECK(pairing == "adjacent" || pairing == "split-halves",
              "headwise: rotary must be 'adjacent', 'split-halves' or None, but is '", *pairing,
              "'");
  return RotaryOptions()
      .pairing(pairing == "adjacent" ? RotaryPairing::Adjacent : RotaryPairing::SplitHalves)
      .base(base)
      .width(width)
      .frequencies(frequencies ? frequencies->vec() : std::vector<double>());
}

/// Defines an operator that is made of others, which every transform then looks through.
template <class Function>
void define_composite(torch::Library& library, const std::string& schema, Function* function) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(), c10::DispatchKey::CompositeImplicitAutograd, function);
  library.impl(name.c_str(), c10::DispatchKey::FuncTorchVmapMode, function);
}

}  // namespace headwise::python
