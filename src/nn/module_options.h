// Checks and prints the options that the modules with parameters share.
#pragma once

#include <c10/util/Exception.h>

#include <cmath>
#include <cstdint>
#include <optional>
#include <ostream>

#include "headwise/nn/multi_head_base.h"
#include "ops/layers/rotary.h"

namespace headwise::nn {

/// The value of a size whose default the module's constructor has filled in.
inline std::int64_t filled(const std::optional<std::int64_t>& size) {
  TORCH_CHECK(size.has_value(), "headwise: a module's sizes must not be unset after it is built");
  return *size;
}

inline bool has_output_bias(const MultiHeadAttentionOptions& options) {
  return options.output_bias().value_or(options.bias());
}

inline void check_positive(const char* owner, const char* name, std::int64_t size) {
  TORCH_CHECK(size > 0, owner, ": ", name, " must be at least 1, but is ", size);
}

/// Fills in `kdim` and `vdim`, and throws if an option is out of range.
template <class Options>
Options completed(const char* module, Options options) {
  options.kdim(options.kdim().value_or(options.d_model()));
  options.vdim(options.vdim().value_or(options.d_model()));
  const std::int64_t d_k = filled(options.d_k());
  check_positive(module, "d_model", options.d_model());
  check_positive(module, "d_k", d_k);
  check_positive(module, "d_v", filled(options.d_v()));
  check_positive(module, "kdim", filled(options.kdim()));
  check_positive(module, "vdim", filled(options.vdim()));
  TORCH_CHECK(options.dropout() >= 0 && options.dropout() < 1, module,
              ": dropout must be in [0, 1), but is ", options.dropout());
  if (const auto& rotary = options.rotary()) {
    ops::check_rotary(module, d_k, *rotary);
  }
  return options;
}

/// A module's options are public. An edit that cannot reach its layers must not pass for one that
/// has.
template <class Options>
void check_unchanged(const char* module, const Options& now, const Options& built,
                     const char* may_change) {
  TORCH_CHECK(now == built, module, ": its options were edited, but only ", may_change,
              " can change after it is built; build another, and load this one's state_dict");
}

/// `built` with those options of `now` that a module with its own projections reads at each call.
template <class Options>
Options with_steps_of(const Options& now, Options built) {
  return built.dropout(now.dropout()).rotary(now.rotary()).qk_norm(now.qk_norm());
}

/// The head widths, then whatever is not at its default.
template <class Options>
void print_options(std::ostream& stream, const Options& options) {
  stream << ", d_k=" << filled(options.d_k()) << ", d_v=" << filled(options.d_v());
  if (options.kdim() != options.d_model() || options.vdim() != options.d_model()) {
    stream << ", kdim=" << filled(options.kdim()) << ", vdim=" << filled(options.vdim());
  }
  if (!options.bias()) {
    stream << ", bias=false";
  }
  if constexpr (std::is_same_v<Options, MultiHeadAttentionOptions>) {
    if (has_output_bias(options) != options.bias()) {
      stream << ", output_bias=" << (options.bias() ? "false" : "true");
    }
    stream << (options.qk_gain() ? ", qk_gain=true" : "");
  }
  if (options.dropout() > 0) {
    stream << ", dropout=" << options.dropout();
  }
  if (const auto& rotary = options.rotary()) {
    stream << ", rotary="
           << (rotary->pairing() == RotaryPairing::Adjacent ? "adjacent" : "split_halves");
    rotary->frequencies().empty()
        ? stream << ", rotary_base=" << rotary->base()
        : stream << ", rotary_frequencies=" << rotary->frequencies().size();
    if (const auto& width = rotary->width()) {
      stream << ", rotary_width=" << *width;
    }
  }
  if (options.qk_norm()) {
    stream << ", qk_norm=true";
  }
}

}  // namespace headwise::nn
