// All that headwise asks of c10d. The build has either c10d.cpp or without_c10d.cpp.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "train/ranks/launch.h"

namespace headwise::train {

/// Each call works in place on a contiguous tensor: through Gloo on the CPU, and NCCL on a GPU.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void sum(const at::Tensor& values) = 0;
  /// From rank 0.
  virtual void broadcast(const at::Tensor& values) = 0;
};

/// Waits for the other ranks. It may be null if there are none.
std::unique_ptr<Transport> connect_ranks(const Launch& launch);

}  // namespace headwise::train
