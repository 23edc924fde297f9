// The pattern of kernel/dropout.h in LibTorch's operators, on any device.
#pragma once

#include <ATen/core/Tensor.h>

namespace headwise::ops {

/// An int64 scalar on `device`, so that no host waits for it and a graph draws it anew.
at::Tensor draw_seed(at::Device device);

/// Until the end of the scope, this thread draws a GPU's seeds many in one launch.
class SeedPool {
 public:
  SeedPool();
  ~SeedPool();
  SeedPool(const SeedPool&) = delete;
  SeedPool& operator=(const SeedPool&) = delete;

  at::Tensor next(at::Device gpu);

 private:
  SeedPool* outer_;
  at::Tensor seeds_;
  std::int64_t used_ = 0;
};

/// Bool [..., S], for int64 `rows` [...] and `columns` [S]: true where an element is dropped.
at::Tensor dropped_elements(const at::Tensor& seed, double rate, const at::Tensor& rows,
                            const at::Tensor& columns);

}  // namespace headwise::ops
