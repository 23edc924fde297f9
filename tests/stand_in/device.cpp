// What LibTorch and headwise ask about the devices: their number, streams, generators and kind.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <utility>

#include "gpu/runtime.h"
#include "stand_in/graph.h"
#include "stand_in/stand_in.h"

namespace headwise::stand_in {
namespace {

thread_local c10::DeviceIndex current_index = 0;
thread_local std::array<c10::StreamId, kDevices> current_streams{};

c10::DeviceIndex checked_index(c10::DeviceIndex index) {
  TORCH_CHECK(index < kDevices, "CUDA error: invalid device ordinal");
  return index < 0 ? current_index : index;
}

gpu::Properties& shared_properties() {
  static gpu::Properties properties = [] {
    const char* chosen = std::getenv("HEADWISE_STAND_IN_CAPABILITY");
    return gpu::Properties{"a stand-in on the CPU", chosen ? std::stoi(chosen) : kHopper};
  }();
  return properties;
}

/// Operations finish before they return, so there is nothing for an event to order.
class Guard : public c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
 public:
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {c10::kCUDA, current_index}; }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kCUDA, std::exchange(current_index, checked_index(device.index()))};
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return stream(device, 1);
  }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return stream(device, current_streams[index_of(device)]);
  }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return std::bit_cast<void*>(stream.id() * kDevices + stream.device_index());
  }

  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }

 private:
  static c10::DeviceIndex index_of(c10::Device device) {
    return device.has_index() ? device.index() : current_index;
  }
  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, index_of(device)}, id);
  }
};

class Hooks : public at::CUDAHooksInterface {
 public:
  explicit Hooks(at::CUDAHooksArgs /*none*/) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  long versionCUDART() const override { return 0; }
  int getNumGPUs() const override { return kDevices; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex current_device() const override { return current_index; }
  void deviceSynchronize(c10::DeviceIndex /*index*/) const override {
    refuse_during_capture("waiting for the device");
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    static const std::array<at::Generator, kDevices> kGenerators{at::detail::createCPUGenerator(),
                                                                 at::detail::createCPUGenerator()};
    return kGenerators.at(checked_index(index));
  }
};

const Guard kGuard;
const c10::impl::DeviceGuardImplRegistrar kGuardRegistration(c10::kCUDA, &kGuard);
const at::RegistererCUDAHooksRegistry kHooksRegistration(
    "CUDAHooks", at::CUDAHooksRegistry(), at::RegistererCUDAHooksRegistry::DefaultCreator<Hooks>);

}  // namespace

bool has_fault(std::string_view name) {
  const char* planted = std::getenv("HEADWISE_STAND_IN_FAULT");
  return planted != nullptr && planted == name;
}

CapabilityScope::CapabilityScope(int capability)
    : previous_(std::exchange(shared_properties().capability, capability)) {}

CapabilityScope::~CapabilityScope() { shared_properties().capability = previous_; }

}  // namespace headwise::stand_in

const headwise::gpu::Properties& headwise::gpu::properties(c10::Device device) {
  TORCH_CHECK(device.is_cuda() && device.has_index(), device, " is not one of the GPUs");
  return stand_in::shared_properties();
}
