// Compiles attention once for each SIMD target, and calls the best one that the CPU has.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu/attention/dispatch.cpp"
#include <hwy/foreach_target.h>  // includes this file again for each SIMD target

#include "kernel/cpu/attention/backward-inl.h"
#include "kernel/cpu/attention/few_rows-inl.h"
#include "kernel/cpu/attention/forward-inl.h"
#include "kernel/cpu/attention/small_heads-inl.h"

#if HWY_ONCE
namespace headwise::kernel {

HWY_EXPORT(forward_panel);
HWY_EXPORT(forward_few_rows);
HWY_EXPORT(backward_task);
HWY_EXPORT(forward_small_heads);
HWY_EXPORT(backward_small_heads);

void run_forward(const Panel& panel, const Panel& next, Range keys, const ForwardResult& result) {
  HWY_DYNAMIC_DISPATCH(forward_panel)(panel, next, keys, result);
}

void run_few_rows(const Problem& problem, const FewRowsTask& task, const ForwardResult& result) {
  HWY_DYNAMIC_DISPATCH(forward_few_rows)(problem, task, result);
}

void run_backward(const Problem& problem, const BackwardTask& task, const BackwardInputs& inputs,
                  const Gradients& gradients) {
  HWY_DYNAMIC_DISPATCH(backward_task)(problem, task, inputs, gradients);
}

void run_small_forward(const Problem& problem, Range kv_heads, const ForwardResult& result) {
  HWY_DYNAMIC_DISPATCH(forward_small_heads)(problem, kv_heads, result);
}

void run_small_backward(const Problem& problem, Range kv_heads, const Input& grad_out,
                        const Gradients& gradients) {
  HWY_DYNAMIC_DISPATCH(backward_small_heads)(problem, kv_heads, grad_out, gradients);
}

}  // namespace headwise::kernel
#endif
