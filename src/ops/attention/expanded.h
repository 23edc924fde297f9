// A mask or bias that `expand` has broadcast should cost what it did before.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace headwise::ops {

/// A view with size 1 in each of the first four dimensions that only repeats. A tensor that is
/// being differentiated or traced is passed on, since each of its elements has its own derivative.
at::Tensor without_repeats(const at::Tensor& x);

/// A way for a gradient to go around an expanded tensor, and so to keep the size of its source.
struct Shortcut {
  at::Tensor source;  // in the expanded one's dimensions; undefined if there is no such way
  /// For the backward pass: whether a hook or a caller awaits the expanded tensor's own gradient.
  std::function<bool()> is_closed;
};

Shortcut shortcut_around(const at::Tensor& x);

}  // namespace headwise::ops
