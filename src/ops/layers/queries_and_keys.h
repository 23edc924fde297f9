// The optional steps between the projections and the scores.
#pragma once

#include <ATen/core/Tensor.h>

namespace headwise::ops {

constexpr double kQkNormEpsilon = 1e-6;

/// What `qk_norm` does to a query or a key.
at::Tensor rms_normed(const at::Tensor& x);

/// Those steps, for a projection [B,L,*] whose first `heads` heads are the queries' and the keys'.
struct QueriesAndKeys {
  std::int64_t heads;
  std::int64_t width;
  bool are_normed;
  at::Tensor rotations;  // optional; as `rotations_at` gives them
};

at::Tensor normed_and_rotated(const at::Tensor& projection, const QueriesAndKeys& steps);

}  // namespace headwise::ops
