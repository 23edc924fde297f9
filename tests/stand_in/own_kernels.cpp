// headwise's own CUDA kernels on the stand-in: the emulator runs them on its memory and streams.
#include <array>
#include <bit>
#include <csignal>
#include <thread>
#include <unordered_set>

#include "emulator/emulator.h"
#include "stand_in/graph.h"
#include "stand_in/memory.h"
#include "stand_in/stand_in.h"

namespace headwise::stand_in {
namespace {

/// Loses one in every 256 chunks of a row, so the results are finite but wrong.
void* with_lost_chunks(const void* address, std::size_t bytes) {
  thread_local std::array<char, 16> zeros;
  zeros = {};
  const bool is_lost = bytes == zeros.size() && std::bit_cast<std::uintptr_t>(address) % 4096 == 0;
  return is_lost ? zeros.data() : host_address(address, bytes);
}

constexpr std::uintptr_t kSector = 32;  // the least that a GPU's memory moves
thread_local std::unordered_set<std::uintptr_t> sectors;

void* with_sector_noted(const void* address, std::size_t bytes) {
  sectors.insert(std::bit_cast<std::uintptr_t>(address) / kSector);
  return host_address(address, bytes);
}

}  // namespace
}  // namespace headwise::stand_in

void headwise::emulator::submit(const Launch& launch, void* stream) {
  const auto* devices = c10::impl::getDeviceGuardImpl(at::kCUDA);
  const at::Device device = devices->getDevice();
  TORCH_CHECK(stream == devices->getStreamNativeHandle(devices->getStream(device)),
              "a kernel was launched on another stream than the current device's current one");
  stand_in::count_launch();
  TORCH_CHECK(!stand_in::has_fault("kernel-memory"), "CUDA error: out of memory");
  if (stand_in::has_fault("kernel-crash")) {
    std::raise(SIGSEGV);
  }
  if (stand_in::has_fault("kernel-hang")) {
    std::this_thread::sleep_for(std::chrono::hours(1));
  }
  const Resolve resolve =
      stand_in::has_fault("kernel-wrong") ? stand_in::with_lost_chunks : stand_in::host_address;
  const auto run_now = [launch, resolve] {
    thread_local unsigned launches = 0;
    Traffic unused;
    run(launch, stand_in::is_counting() ? stand_in::with_sector_noted : resolve, ++launches,
        unused);
    stand_in::count_bytes(std::ssize(std::exchange(stand_in::sectors, {})) *
                          std::int64_t{stand_in::kSector});
  };
  stand_in::is_capturing() ? stand_in::record_for_replay(device, run_now) : run_now();
}
