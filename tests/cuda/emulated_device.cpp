#include <sys/mman.h>

#include <bit>
#include <cstring>
#include <map>

#include "cuda/device.h"
#include "kernel/cuda/attention.h"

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

std::vector<int> capabilities() { return {cuda::kLeastCapability, cuda::kHopper}; }

std::shared_ptr<void> allocate(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    throw std::bad_alloc();
  }
  sizes_by_start[std::bit_cast<std::uintptr_t>(memory)] = bytes;
  return {memory, [bytes](void* block) {
            sizes_by_start.erase(std::bit_cast<std::uintptr_t>(block));
            munmap(block, bytes);
          }};
}

void copy(void* target, std::size_t target_step, const void* source, std::size_t source_step,
          std::size_t bytes, std::size_t runs) {
  for (std::size_t run = 0; run < runs; ++run) {
    std::memcpy(static_cast<char*>(target) + run * target_step,
                static_cast<const char*>(source) + run * source_step, bytes);
  }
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
