#include "headwise/train/device.h"

#include <ATen/Context.h>
#include <torch/cuda.h>

#include <charconv>
#include <filesystem>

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

}  // namespace

c10::Device select_device(const std::string& name) {
  if (name == "cpu") {
    return c10::kCPU;
  }
  const auto count = unsigned{static_cast<std::uint8_t>(torch::cuda::device_count())};
  if (name == "auto") {
    return count > 0 ? c10::Device(c10::kCUDA, 0) : c10::Device(c10::kCPU);
  }
  unsigned index = 0;
  if (name != "cuda") {
    constexpr std::string_view kPrefix = "cuda:";
    const char* end = name.data() + name.size();
    const auto read =
        std::from_chars(name.data() + std::min(name.size(), kPrefix.size()), end, index);
    TORCH_CHECK(name.starts_with(kPrefix) && read.ec == std::errc() && read.ptr == end,
                "the device must be auto, cpu, cuda or cuda:N, but is '", name, "'");
  }
  TORCH_CHECK(count > 0, "a GPU was asked for (", name, "), but ", why_no_gpu());
  TORCH_CHECK(index < count, "there is no ", name, ": the GPUs are cuda:0 to cuda:", count - 1);
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

}  // namespace headwise
