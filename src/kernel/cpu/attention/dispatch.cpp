// Compiles attention once for each SIMD target, and calls the best one that the CPU has.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu/attention/dispatch.cpp"
#include <hwy/foreach_target.h>  // includes this file again for each SIMD target

#include "kernel/cpu/attention/backward-inl.h"
#include "kernel/cpu/attention/forward-inl.h"

#if HWY_ONCE
namespace headwise::kernel {

HWY_EXPORT(forward_panel);
HWY_EXPORT(backward_task);

void run_forward(const Panel& panel, Range keys, const ForwardResult& result) {
  HWY_DYNAMIC_DISPATCH(forward_panel)(panel, keys, result);
}

void run_backward(const Problem& problem, const BackwardTask& task, const BackwardInputs& inputs,
                  const Gradients& gradients) {
  HWY_DYNAMIC_DISPATCH(backward_task)(problem, task, inputs, gradients);
}

}  // namespace headwise::kernel
#endif
