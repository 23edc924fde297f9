#include <bit>
#include <cstring>
#include <map>

#include "cuda/device.h"

namespace headwise::kernel::test::device {
namespace {

std::map<std::uintptr_t, std::size_t, std::greater<>> sizes_by_start;

void* resolve(const void* address, std::size_t bytes) {
  const auto start = std::bit_cast<std::uintptr_t>(address);
  const auto block = sizes_by_start.lower_bound(start);
  const bool inside =
      block != sizes_by_start.end() && start + bytes <= block->first + block->second;
  return inside ? const_cast<void*>(address) : nullptr;
}

}  // namespace

bool is_present() { return true; }

std::shared_ptr<void> upload(const void* host, std::size_t bytes) {
  void* memory = std::memcpy(::operator new(bytes), host, bytes);
  sizes_by_start[std::bit_cast<std::uintptr_t>(memory)] = bytes;
  return {memory, [](void* block) {
            sizes_by_start.erase(std::bit_cast<std::uintptr_t>(block));
            ::operator delete(block);
          }};
}

void download(void* host, const void* source, std::size_t bytes) {
  std::memcpy(host, source, bytes);
}

emulator::Traffic& traffic() {
  static emulator::Traffic all;
  return all;
}

}  // namespace headwise::kernel::test::device

void headwise::emulator::submit(const Launch& launch, void* /*stream*/) {
  static unsigned launches = 0;
  run(launch, kernel::test::device::resolve, ++launches, kernel::test::device::traffic());
}
