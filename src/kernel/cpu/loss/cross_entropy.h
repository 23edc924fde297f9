#pragma once

#include "kernel/cpu/machine.h"

namespace headwise::kernel {

/// -log softmax(logits)[target] for each row. Both sizes are at least 1.
struct CrossEntropy {
  std::int64_t rows = 1;
  std::int64_t classes = 1;
  const float* logits = nullptr;          // [rows, classes], dense
  const std::int64_t* targets = nullptr;  // [rows], below `classes`; a negative one is not scored
};

double summed_loss(const CrossEntropy& loss, const Workers& workers);

/// The gradient of `factor` times that sum, shaped like the logits.
void loss_gradient(const CrossEntropy& loss, float factor, float* gradient, const Workers& workers);

}  // namespace headwise::kernel
