// A stand-in for two CUDA devices, computed on the CPU. A program that links it, in place of
// libtorch_cuda, takes every branch that it would take on a GPU. docs/gpu.md says how far the
// likeness goes.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace headwise::stand_in {

constexpr int kDevices = 2;

// Compute capabilities.
constexpr int kTuring = 75;
constexpr int kAmpere = 80;
constexpr int kHopper = 90;

struct Counts {
  std::int64_t operations = 0;  // each is a launch or more on a GPU; views and allocations are none
  std::int64_t host_reads = 0;  // each waits for the device
  std::int64_t transfers = 0;   // between two devices, or a device and the host
  std::int64_t bytes = 0;       // that each operation reads or writes, with each counted once
};

/// What `work` asks of the devices.
Counts count(const std::function<void()>& work);

/// Counts an operation that does not go through LibTorch.
void count_launch();
/// Whether such an operation has to work out its bytes, and where it adds them.
bool is_counting();
void count_bytes(std::int64_t bytes);

/// Whether HEADWISE_STAND_IN_FAULT is `name`. docs/gpu.md lists the faults.
bool has_fault(std::string_view name);

/// Gives the devices another compute capability until the end of the scope. Outside one it is
/// HEADWISE_STAND_IN_CAPABILITY, such as 75, or else 90.
class CapabilityScope {
 public:
  explicit CapabilityScope(int capability);
  ~CapabilityScope();
  CapabilityScope(const CapabilityScope&) = delete;
  CapabilityScope& operator=(const CapabilityScope&) = delete;

 private:
  int previous_;
};

}  // namespace headwise::stand_in
