// The layers that have a kernel on a GPU. Each gives nothing unless the kernel takes its tensors,
// and has passed and won in that GPU's profile. The caller then computes the formula, which the
// kernel's node also falls back on for higher derivatives.
#pragma once

#include <optional>

#include "ops/layers/fused.h"
#include "ops/layers/norm.h"
#include "ops/layers/queries_and_keys.h"
#include "ops/profile.h"

namespace headwise::ops {

/// Why no profile could have these kernels run on `gpu`.
std::optional<std::string> why_gpu_layers_cannot_run_on(at::Device gpu);

/// Under autocast, for a float32 stream and weights.
std::optional<NormedSum> normed_sum_on_gpu(Residual stream, const NormWeights& norm,
                                           bool for_products);

/// `layer` is `SquaredRelu` or `SwiGlu`.
std::optional<at::Tensor> activation_on_gpu(GpuLayer layer, const at::Tensor& x,
                                            at::Tensor (*formula)(const at::Tensor&));

/// Whether the next can run, which needs no `rotations` yet.
bool gpu_takes(const at::Tensor& projection, const QueriesAndKeys& steps);
/// `normed_and_rotated`, for a product's result that nothing else reads. It may overwrite that, and
/// it overwrites the gradient that it gets.
at::Tensor normed_and_rotated_on_gpu(const at::Tensor& projection, const QueriesAndKeys& steps);

}  // namespace headwise::ops
