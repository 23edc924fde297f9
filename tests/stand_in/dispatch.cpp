// Every operator on a device tensor comes here. It is checked as CUDA would check it, counted,
// perhaps recorded, and computed on the host's alias of the memory.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <set>

#include "gpu/runtime.h"
#include "stand_in/graph.h"
#include "stand_in/kernels.h"
#include "stand_in/memory.h"
#include "stand_in/stand_in.h"

namespace headwise::stand_in {
namespace {

using Tensors = std::vector<at::Tensor>;

std::atomic<std::int64_t> operations = 0;
std::atomic<std::int64_t> host_reads = 0;
std::atomic<std::int64_t> transfers = 0;
std::atomic<std::int64_t> bytes_moved = 0;
std::atomic<bool> counting = false;

/// `value` with each defined tensor in it, or in its list, replaced.
template <class Replace>
c10::IValue map_tensors(const c10::IValue& value, const Replace& replace) {
  if (value.isTensor() && value.toTensor().defined()) {
    return replace(value.toTensor());
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    return value;
  }
  c10::impl::GenericList list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) {
    list.set(i, map_tensors(list.get(i), replace));
  }
  return list;
}

Tensors tensors_in(c10::ArrayRef<c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    map_tensors(value, [&](const at::Tensor& x) { return tensors.emplace_back(x); });
  }
  return tensors;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

Tensors tensors_written(const c10::FunctionSchema& schema, const Stack& arguments) {
  Stack written;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    written.push_back(is_written(schema.arguments()[i]) ? arguments[i] : c10::IValue());
  }
  return tensors_in(written);
}

bool only_makes_a_view(const c10::FunctionSchema& schema) {
  const bool returns_alias =
      !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr;
  return (returns_alias && !is_written(schema.returns()[0])) || schema.name() == "aten::set_" ||
         schema.name() == "aten::is_set_to";
}

bool only_allocates(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return name == "aten::empty" || name == "aten::empty_strided" || name == "aten::resize_";
}

/// Whether the host needs a value, or a size that depends on one.
bool reads_on_host(const Launch& launch) {
  const c10::FunctionSchema& schema = launch.op.schema();
  if (schema.argumentIndexWithName("indices") && launch["indices"].isList()) {
    const Tensors indices = tensors_in(launch["indices"]);
    return std::any_of(indices.begin(), indices.end(),
                       [](const at::Tensor& x) { return x.scalar_type() == at::kBool; });
  }
  if (schema.name() == "aten::equal") {  // a tensor is taken to equal itself
    return !launch.tensor("self").is_same(launch.tensor("other"));
  }
  if (schema.name() == "aten::repeat_interleave") {
    return launch["output_size"].isNone();
  }
  return launch.op.hasTag(at::Tag::data_dependent_output) ||
         launch.op.hasTag(at::Tag::dynamic_output_shape);
}

/// PyTorch builds these with NVRTC at their first use, which not every installation can do.
bool is_compiled_at_run_time(const std::string& name) {
  static const std::set<std::string> kNames{"aten::exp2",      "aten::erfc",   "aten::erfinv",
                                            "aten::sinc",      "aten::lgamma", "aten::digamma",
                                            "aten::polygamma", "aten::i0",     "aten::gcd",
                                            "aten::lcm",       "aten::prod"};
  return kNames.contains(name) || name.starts_with("aten::special_");
}

at::Device device_of(const Stack& arguments) {
  for (const at::Tensor& x : tensors_in(arguments)) {
    if (x.is_cuda()) {
      return x.device();
    }
  }
  const c10::impl::DeviceGuardImplInterface* guard = c10::impl::getDeviceGuardImpl(at::kCUDA);
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().has_index()) {
      TORCH_CHECK(argument.toDevice().index() < kDevices, "CUDA error: invalid device ordinal");
      return argument.toDevice();
    }
  }
  return guard->getDevice();
}

/// Refuses what CUDA would refuse, and counts the rest.
void admit(const Launch& launch) {
  const c10::FunctionSchema& schema = launch.op.schema();
  const std::string& name = schema.name();
  TORCH_CHECK(!is_compiled_at_run_time(name), "nvrtc: failed to open libnvrtc-builtins for ", name);
  if (name == "aten::copy_" && launch.tensor("self").device() != launch.tensor("src").device()) {
    refuse_during_capture("a transfer");
    ++transfers;
    host_reads += launch.tensor("self").is_cpu() ? 1 : 0;
    return;
  }
  const auto require_on_device = [&](const at::Tensor& x, bool may_be_a_number) {
    TORCH_CHECK(x.device() == launch.device || (may_be_a_number && x.is_cpu() && x.dim() == 0),
                "Expected all tensors to be on the same device, but ", name, " found ",
                launch.device, " and ", x.device());
  };
  for (const at::Tensor& x : tensors_in(launch.arguments)) {
    require_on_device(x, /*may_be_a_number=*/true);
  }
  for (const at::Tensor& x : tensors_written(schema, launch.arguments)) {
    require_on_device(x, /*may_be_a_number=*/false);
  }
  if (reads_on_host(launch)) {
    refuse_during_capture("a host read by " + name);
    ++host_reads;
  }
  TORCH_CHECK(only_allocates(schema) || gpu::properties(launch.device).capability >= kTuring,
              "CUDA error: no kernel image is available for execution on the device");
  operations += only_allocates(schema) ? 0 : 1;
}

/// A number on the host goes into a launch by value, so a graph keeps the one that it saw.
at::Tensor frozen(const at::Tensor& number) {
  at::Tensor copy = number.detach().clone();
  copy.unsafeGetTensorImpl()->set_wrapped_number(number.unsafeGetTensorImpl()->is_wrapped_number());
  return copy;
}

Launch with_host_aliases(Launch launch) {
  for (c10::IValue& argument : launch.arguments) {
    argument =
        argument.isDevice() ? at::Device(at::kCPU) : map_tensors(argument, [](const auto& x) {
          if (x.is_cuda()) {
            return on_host(x);
          }
          return is_capturing() ? frozen(x) : x;
        });
  }
  return launch;
}

Stack run_and_record(const Launch& launch) {
  const c10::FunctionSchema& schema = launch.op.schema();
  for (const at::Tensor& x : tensors_written(schema, launch.arguments)) {
    note_overwrite(x);
  }
  Stack results = run_kernel(launch);
  const Tensors fresh = schema.is_mutable() ? Tensors() : tensors_in(results);
  std::for_each(fresh.begin(), fresh.end(), note_result);
  record_for_replay(launch.device, [launch, fresh] {
    const Tensors again = tensors_in(run_kernel(launch));
    for (std::size_t i = 0; i < fresh.size(); ++i) {
      fresh[i].copy_(again[i]);
    }
  });
  return results;
}

Stack allocate(const Launch& launch) {
  const Tensors resized = tensors_in(launch.arguments);
  const std::size_t bytes_kept = resized.empty() ? 0 : resized[0].storage().nbytes();
  Stack results = run_kernel(launch);
  poison(results[0].toTensor().storage(), bytes_kept);
  if (is_capturing()) {  // a graph keeps the memory that its kernels point to
    record_for_replay(launch.device, [results] {});
  }
  return results;
}

/// The device's tensors for `results`: an argument where the operator wrote into one, else new.
void return_results(const Launch& launch, const Launch& on_cpu, const Stack& results,
                    Stack& stack) {
  const Tensors written = tensors_written(launch.op.schema(), launch.arguments);
  const Tensors aliases = tensors_written(launch.op.schema(), on_cpu.arguments);
  for (std::size_t i = 0; i < written.size(); ++i) {
    if (written[i].is_cuda()) {
      follow_resize(written[i], aliases[i]);
    }
  }
  for (const c10::IValue& result : results) {
    stack.push_back(map_tensors(result, [&](const at::Tensor& x) {
      const auto same = std::find_if(aliases.begin(), aliases.end(),
                                     [&](const at::Tensor& alias) { return alias.is_same(x); });
      return same == aliases.end() ? on_device(x, launch.device) : written[same - aliases.begin()];
    }));
  }
}

/// Without what they repeat by broadcasting, and with a tensor that comes twice only once.
std::int64_t bytes_in(const Tensors& operands) {
  std::set<std::pair<const void*, std::int64_t>> distinct;
  std::int64_t total = 0;
  for (const at::Tensor& x : operands) {
    std::int64_t bytes = x.element_size();
    for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
      bytes *= x.stride(dim) == 0 ? 1 : x.size(dim);
    }
    total += x.has_storage() && distinct.emplace(x.const_data_ptr(), bytes).second ? bytes : 0;
  }
  return total;
}

void dispatch(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  if (only_makes_a_view(schema)) {  // the CPU's code for these touches no element
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    return;
  }
  Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const Launch launch{op, device_of(arguments), std::move(arguments)};
  admit(launch);
  const Launch on_cpu = with_host_aliases(launch);
  const Kernel compute = is_capturing() ? run_and_record : run_kernel;
  const Stack results = (only_allocates(schema) ? allocate : compute)(on_cpu);
  if (counting && !only_allocates(schema)) {
    Stack operands = on_cpu.arguments;
    operands.insert(operands.end(), results.begin(), results.end());
    count_bytes(bytes_in(tensors_in(operands)));
  }
  return_results(launch, on_cpu, results, *stack);
}

/// Those that CUDA has a kernel for. LibTorch composes all the others out of them.
bool has_kernel(const c10::OperatorHandle& op) {
  const auto& [name, overload] = op.operator_name();
  const bool is_fused = name.starts_with("aten::_foreach_") || attention_kernels().contains(name);
  return name.starts_with("aten::") && name != "aten::_fused_sdp_choice" &&
         (op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || name == "aten::copy_" ||
          (is_fused && !overload.ends_with("out")));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (const auto op = dispatcher.findSchema(name); op && has_kernel(*op)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<dispatch>());
    }
  }
}

void count_launch() { ++operations; }

bool is_counting() { return counting; }

void count_bytes(std::int64_t bytes) { bytes_moved += bytes; }

Counts count(const std::function<void()>& work) {
  const Counts before{operations, host_reads, transfers, bytes_moved};
  counting = true;
  const auto stop = c10::make_scope_exit([] { counting = false; });
  work();
  return {operations - before.operations, host_reads - before.host_reads,
          transfers - before.transfers, bytes_moved - before.bytes};
}

}  // namespace headwise::stand_in
