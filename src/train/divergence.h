#pragma once

#include <c10/util/Exception.h>

namespace headwise::train {

/// What the trainer throws when the loss or a weight stops being finite.
struct Divergence : c10::Error {
  using c10::Error::Error;
};

}  // namespace headwise::train
