// All that the torch backend knows of the device. It is the only part of the backend that
// a machine without a GPU cannot run, so tests put a stand-in here.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "ops/torch_plan.h"

namespace headwise::ops {

/// Arguments that already meet the kernel's demands.
struct FusedCall {
  FusedKernel kernel;
  at::Tensor q, k, v;
  at::Tensor mask;  // additive, [B,H,L,S], or undefined
  bool causal;
  double dropout;
  double scale;
};

struct TorchDevice {
  Abilities abilities;
  std::function<at::Tensor(const FusedCall&)> run;
};

TorchDevice torch_device(at::Device device);

}  // namespace headwise::ops
