// The memory of the device that the CUDA kernel's tests run on: the emulator's, or a real GPU's.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "emulator/emulator.h"

namespace headwise::kernel::test::device {

/// One for each family of variants that it can run. There are none without a device.
std::vector<int> capabilities();

/// Exactly `bytes` on the device. On the emulator, only what is written takes up memory.
std::shared_ptr<void> allocate(std::size_t bytes);
/// Copies `runs` runs of `bytes` to or from the device. On each side, one run starts `step` bytes
/// after the last. It waits for the device, and throws if a kernel has faulted.
void copy(void* target, std::size_t target_step, const void* source, std::size_t source_step,
          std::size_t bytes, std::size_t runs);

/// What all launches so far have read. Only the emulated device defines this.
emulator::Traffic& traffic();

/// Arrays on the device, which live as long as this does.
class Memory {
 public:
  template <class T>
  T* unfilled(std::size_t count) {
    return static_cast<T*>(blocks_.emplace_back(allocate(count * sizeof(T))).get());
  }

  template <class T>
  T* copy_of(const T* host, std::size_t count) {
    if (host == nullptr) {
      return nullptr;
    }
    T* target = unfilled<T>(count);
    const std::size_t bytes = count * sizeof(T);
    copy(target, bytes, host, bytes, bytes, 1);
    return target;
  }

  template <class T>
  T* filled(std::size_t count, const T& value) {
    return copy_of(std::vector<T>(count, value).data(), count);
  }

 private:
  std::vector<std::shared_ptr<void>> blocks_;
};

template <class T>
std::vector<T> read(const void* source, std::size_t count) {
  std::vector<T> values(count);
  const std::size_t bytes = count * sizeof(T);
  copy(values.data(), bytes, source, bytes, bytes, 1);
  return values;
}

}  // namespace headwise::kernel::test::device
