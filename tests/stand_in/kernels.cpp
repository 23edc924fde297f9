#include "stand_in/kernels.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "gpu/runtime.h"
#include "stand_in/graph.h"
#include "stand_in/stand_in.h"

namespace headwise::stand_in {
namespace {

Stack on_the_cpu(const Launch& launch) {
  Stack stack = launch.arguments;
  launch.op.callBoxed(stack);
  return stack;
}

/// Tensor cores sum 16-bit products in float32, and take bfloat16 and TF32 only from Ampere on.
Stack matrix_product(const Launch& launch) {
  const at::ScalarType type = launch.tensor("self").scalar_type();
  TORCH_CHECK(type != at::kBFloat16 || gpu::has_bfloat16(launch.device),
              "this GPU has no bfloat16 matrix product");
  const bool in_tf32 = type == at::kFloat && at::globalContext().allowTF32CuBLAS() &&
                       gpu::has_bfloat16(launch.device);
  if (!at::isReducedFloatingType(type) && !in_tf32) {
    return on_the_cpu(launch);
  }
  Launch wide = launch;
  for (c10::IValue& argument : wide.arguments) {
    if (argument.isTensor()) {
      TORCH_CHECK(argument.toTensor().scalar_type() == type, "the matrices' types must be equal");
      const at::Tensor x = argument.toTensor().to(at::kFloat);
      argument = in_tf32 ? (x.view(at::kInt) & ~0x1fff).view(at::kFloat) : x;
    }
  }
  return {on_the_cpu(wide).front().toTensor().to(type)};
}

/// Makes one gradient infinite in the process's tenth step.
Stack unscale_with_an_overflow(const Launch& launch) {
  static int steps = 0;
  if (!is_capturing() && ++steps == 10) {
    launch["self"].toTensorList().get(0).view(-1)[0].fill_(INFINITY);
  }
  return on_the_cpu(launch);
}

Kernel kernel_for(const c10::FunctionSchema& schema) {
  static const std::set<std::string> kProducts{"aten::mm", "aten::bmm", "aten::addmm",
                                               "aten::baddbmm"};
  if (kProducts.contains(schema.name()) && schema.overload_name().empty()) {
    return matrix_product;
  }
  if (schema.name() == "aten::_amp_foreach_non_finite_check_and_unscale_" &&
      has_fault("overflow")) {
    return unscale_with_an_overflow;
  }
  if (schema.name() == "aten::_efficientzerotensor") {  // a device tensor here needs memory
    return
        [](const Launch& launch) { return Stack{on_the_cpu(launch).front().toTensor().clone()}; };
  }
  const auto fused = attention_kernels().find(schema.name());
  return fused == attention_kernels().end() ? on_the_cpu : fused->second;
}

}  // namespace

Stack run_kernel(const Launch& launch) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::DisableRecordFunctionGuard unseen_by_profilers;
  const Kernel kernel = kernel_for(launch.op.schema());
  if (!launch.op.hasTag(at::Tag::nondeterministic_seeded)) {
    return kernel(launch);
  }
  // Not every random operator takes a generator, so the CPU's own is seeded from the device's.
  at::Generator of_device = at::globalContext().defaultGenerator(launch.device);
  at::Generator of_host = at::detail::getDefaultCPUGenerator();
  const auto restore =
      c10::make_scope_exit([&, state = of_host.get_state()] { of_host.set_state(state); });
  of_host.set_current_seed(of_device.get<at::CPUGeneratorImpl>()->random64());
  return kernel(launch);
}

}  // namespace headwise::stand_in
