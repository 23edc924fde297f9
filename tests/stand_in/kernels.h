// The operators that a GPU computes otherwise than the CPU does, or that only it has.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>
#include <string>

namespace headwise::stand_in {

using torch::jit::Stack;

/// One call of an operator, with CPU tensors in place of the device's.
struct Launch {
  c10::OperatorHandle op;
  at::Device device;
  Stack arguments;

  /// By name, since signatures grow from one LibTorch to the next.
  const c10::IValue& operator[](const char* name) const {
    const std::optional<int> index = op.schema().argumentIndexWithName(name);
    TORCH_CHECK(index, op.schema().name(), " has no argument ", name);
    return arguments.at(*index);
  }
  /// Undefined for None.
  at::Tensor tensor(const char* name) const {
    return (*this)[name].toOptional<at::Tensor>().value_or(at::Tensor());
  }
};

/// From a launch to its results.
using Kernel = Stack (*)(const Launch&);

/// LibTorch's fused attention operators, by name.
const std::map<std::string, Kernel>& attention_kernels();

/// Runs the launch as the device would, with the device's generator.
Stack run_kernel(const Launch& launch);

}  // namespace headwise::stand_in
