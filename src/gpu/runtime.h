// All that headwise asks of CUDA itself, beside LibTorch's operators. The tests' stand-in device
// defines these same functions, and the linker then leaves this layer's sources out.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <string>

namespace headwise::gpu {

struct Properties {
  std::string name;
  int capability = 0;  // 10 * major + minor
};

/// `device` is a GPU with an index, as a tensor's is.
const Properties& properties(c10::Device device);

/// Ampere brought bfloat16 arithmetic, and is also the first GPU that FlashAttention runs on.
inline bool has_bfloat16(c10::Device device) {
  constexpr int kAmpere = 80;
  return device.is_cuda() && properties(device).capability >= kAmpere;
}

/// A recording of the operations on the current stream, which cannot be the default one.
class Graph {
 public:
  virtual ~Graph() = default;

  /// Records what `work` asks of the device, without running it. Nothing there may wait for the
  /// device. If `work` throws, the capture is abandoned and the device can be used again.
  virtual void capture(const std::function<void()>& work) = 0;
  virtual void replay() = 0;
};

/// Throws if graphs were not built. A graph keeps the memory of its temporaries. It shares that
/// with any captured `neighbour`, so the two must not run at once, or read each other's results.
std::unique_ptr<Graph> new_graph(const Graph* neighbour = nullptr);

}  // namespace headwise::gpu
