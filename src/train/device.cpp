#include "headwise/train/device.h"

#include <ATen/Context.h>
#include <ATen/ops/ones.h>
#include <torch/cuda.h>

#include <filesystem>

#include "gpu/runtime.h"
#include "train/ranks/launch.h"

namespace headwise {
namespace {

std::string why_no_gpu() {
  if (!at::detail::getCUDAHooks().isBuilt()) {
    return "this is a CPU build of LibTorch; build headwise against a CUDA build";
  }
  if (!std::filesystem::exists("/dev/nvidiactl") && !std::filesystem::exists("/dev/dxg")) {
    return "no NVIDIA driver is loaded";
  }
  return "CUDA finds none; the driver may be too old for this LibTorch, or CUDA_VISIBLE_DEVICES "
         "may hide it";
}

/// CUDA also lists a GPU that this LibTorch has no code for, and only a launch tells.
std::optional<std::string> why_unusable(c10::Device device) {
  try {
    at::ones({1}, device);
    return std::nullopt;
  } catch (const c10::Error& error) {
    if (error.msg().find("no kernel image") == std::string::npos) {
      throw;
    }
  }
  const auto& [name, capability] = gpu::properties(device);
  return c10::str("this LibTorch has no code for ", device, " (", name, ", compute capability ",
                  capability / 10, ".", capability % 10,
                  "); build headwise against one that has, such as a build for another CUDA");
}

c10::Device named_device(const std::string& name) {
  const auto count = int{static_cast<std::uint8_t>(torch::cuda::device_count())};
  if (name == "cpu" || (name == "auto" && count == 0)) {
    return c10::kCPU;
  }
  if (count > 0 && (name == "auto" || name == "cuda")) {
    const std::int64_t own = train::local_rank();
    TORCH_CHECK(own < count, "local rank ", own, " needs a GPU of its own, but this machine has ",
                count, "; start fewer processes, or choose the device cpu");
    return {c10::kCUDA, static_cast<c10::DeviceIndex>(own)};
  }
  for (c10::Device gpu(c10::kCUDA, 0); gpu.index() < count; gpu.set_index(gpu.index() + 1)) {
    if (name == gpu.str()) {
      return gpu;
    }
  }
  const bool numbered =
      name.starts_with("cuda:") && name.find_last_not_of("0123456789") == 4 && name.size() > 5;
  TORCH_CHECK(name == "cuda" || numbered, "the device must be auto, cpu, cuda or cuda:N, but is '",
              name, "'");
  TORCH_CHECK(count > 0, "a GPU was asked for (", name, "), but ", why_no_gpu());
  TORCH_CHECK(false, "there is no ", name, ": the GPUs are cuda:0 to cuda:", count - 1);
}

}  // namespace

c10::Device select_device(const std::string& name) {
  const c10::Device device = named_device(name);
  const std::optional<std::string> reason = device.is_cuda() ? why_unusable(device) : std::nullopt;
  if (!reason) {
    return device;
  }
  TORCH_CHECK(name == "auto", "a GPU was asked for (", name, "), but ", *reason);
  TORCH_WARN("using the CPU, because ", *reason);
  return c10::kCPU;
}

}  // namespace headwise
