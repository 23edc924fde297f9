// LibTorch's C++ API has autocast's switches, but no guard for them.
#pragma once

#include <ATen/autocast_mode.h>

#include <optional>

namespace headwise::ops {

inline bool autocast_is_on(at::DeviceType device) {
  return at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device);
}

/// The type that autocast would give `x` as the input of a matrix product.
inline at::ScalarType autocast_type(const at::Tensor& x) {
  const bool cast =
      x.is_floating_point() && x.scalar_type() != at::kDouble && autocast_is_on(x.device().type());
  return cast ? at::autocast::get_autocast_dtype(x.device().type()) : x.scalar_type();
}

inline at::Tensor autocast_input(const at::Tensor& x) {
  return x.defined() && autocast_type(x) != x.scalar_type() ? x.to(autocast_type(x)) : x;
}

/// Turns autocast on with the given type, or off without one, until the end of the scope.
class AutocastScope {
 public:
  AutocastScope(at::DeviceType device, std::optional<at::ScalarType> type)
      : device_(device), was_on_(autocast_is_on(device)) {
    if (was_on_ || type) {
      previous_type_ = at::autocast::get_autocast_dtype(device);
      at::autocast::set_autocast_enabled(device, type.has_value());
      at::autocast::set_autocast_dtype(device, type.value_or(*previous_type_));
    }
  }

  ~AutocastScope() {
    if (!previous_type_) {
      return;
    }
    at::autocast::set_autocast_enabled(device_, was_on_);
    at::autocast::set_autocast_dtype(device_, *previous_type_);
    if (!was_on_) {
      at::autocast::clear_cache();  // its copies of the weights go stale at the next update
    }
  }

  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;

 private:
  at::DeviceType device_;
  bool was_on_;
  std::optional<at::ScalarType> previous_type_;
};

}  // namespace headwise::ops
