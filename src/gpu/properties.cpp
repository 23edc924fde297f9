// Asks the driver, whose C interface is stable and needs no toolkit to build against.
#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <array>
#include <vector>

#include "gpu/runtime.h"

namespace headwise::gpu {
namespace {

constexpr int kCapabilityMajor = 75;  // of CUdevice_attribute
constexpr int kCapabilityMinor = 76;

template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const kDriver = dlopen("libcuda.so.1", RTLD_LAZY);
  TORCH_CHECK(kDriver, "headwise: cannot load NVIDIA's driver, libcuda.so.1");
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(kDriver, name));
  TORCH_CHECK(function, "headwise: NVIDIA's driver has no ", name);
  const int error = function(arguments...);
  TORCH_CHECK(error == 0, "headwise: ", name, " failed with CUDA error ", error);
}

std::vector<Properties> of_every_device() {
  int count = 0;
  call_driver("cuInit", 0U);
  call_driver("cuDeviceGetCount", &count);
  std::vector<Properties> all;
  for (int index = 0; index < count; ++index) {
    int device = 0;
    int major = 0;
    int minor = 0;
    std::array<char, 256> name{};
    call_driver("cuDeviceGet", &device, index);
    call_driver("cuDeviceGetName", name.data(), static_cast<int>(name.size()), device);
    call_driver("cuDeviceGetAttribute", &major, kCapabilityMajor, device);
    call_driver("cuDeviceGetAttribute", &minor, kCapabilityMinor, device);
    all.push_back({name.data(), 10 * major + minor});
  }
  return all;
}

}  // namespace

const Properties& properties(c10::Device device) {
  static const std::vector<Properties> kAll = of_every_device();
  return kAll.at(device.index());
}

}  // namespace headwise::gpu
