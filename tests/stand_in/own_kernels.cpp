// headwise's own CUDA kernels on the stand-in: the emulator runs them on its memory and streams.
#include "emulator/emulator.h"
#include "stand_in/graph.h"
#include "stand_in/memory.h"
#include "stand_in/stand_in.h"

void headwise::emulator::submit(const Launch& launch, void* stream) {
  const auto* devices = c10::impl::getDeviceGuardImpl(at::kCUDA);
  const at::Device device = devices->getDevice();
  TORCH_CHECK(stream == devices->getStreamNativeHandle(devices->getStream(device)),
              "a kernel was launched on another stream than the current device's current one");
  stand_in::count_launch();
  const auto run_now = [launch] {
    thread_local unsigned launches = 0;
    Traffic unused;
    run(launch, stand_in::host_address, ++launches, unused);
  };
  stand_in::is_capturing() ? stand_in::record_for_replay(device, run_now) : run_now();
}
