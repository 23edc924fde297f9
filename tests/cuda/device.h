// The memory of the device that the CUDA kernel's tests run on: the emulator's, or a real GPU's.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "emulator/emulator.h"

namespace headwise::kernel::test::device {

bool is_present();

/// A copy of `bytes` on the device, of exactly that size.
std::shared_ptr<void> upload(const void* host, std::size_t bytes);
/// Waits for the device, and throws if a kernel has faulted.
void download(void* host, const void* source, std::size_t bytes);

/// What all launches so far have read. Only the emulated device defines this.
emulator::Traffic& traffic();

/// Arrays on the device, which live as long as this does.
class Memory {
 public:
  template <class T>
  T* copy_of(const T* host, std::size_t count) {
    return host == nullptr
               ? nullptr
               : static_cast<T*>(blocks_.emplace_back(upload(host, count * sizeof(T))).get());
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
  download(values.data(), source, count * sizeof(T));
  return values;
}

}  // namespace headwise::kernel::test::device
