// The torch backend: the whole contract, lowered onto LibTorch's fused kernels.
#pragma once

#include "ops/call.h"
#include "ops/torch_device.h"

namespace headwise::ops {

at::Tensor torch_attention(const Call& call, const TorchDevice& device);

inline at::Tensor torch_attention(const Call& call) {
  return torch_attention(call, torch_device(call.q.device()));
}

}  // namespace headwise::ops
