// Clocks, memory gauges and error measures. docs/performance.md describes the method.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace headwise::bench {

/// Milliseconds.
struct Timing {
  double median = 0;
  double spread = 0;  // half the distance between the quartiles
};

struct Timed {
  std::function<void()> prepare;  // before each run, off the clock
  std::function<void()> run;
};

/// Warms each up, then times them in turn, for about `seconds` and at least five rounds. A GPU
/// replays `prepare` and `run` as graphs, so neither may wait for it, and the host's time is left
/// out.
std::vector<Timing> time_in_turn(const std::vector<Timed>& contenders, at::Device device,
                                 double seconds);

/// The most memory, in bytes, that `work` adds at any moment: resident memory on the CPU, and
/// LibTorch's allocations on a GPU.
double peak_memory(at::Device device, const std::function<void()>& work);

/// Keeps all of LibTorch's threads on multiply-adds for about as many `operations`, or enough
/// to time, and returns how many were done.
double saturate_cpu(double operations, at::ScalarType type);

/// Has all threads read the memory of `tensors`, each of which fills its own without a gap.
void read_once(at::TensorList tensors);

/// Fills tensors with normal values that differ each time. They are copied from a pool, since
/// drawing them anew takes one thread so long that the others fall asleep.
class FreshValues {
 public:
  FreshValues(std::int64_t largest, const at::TensorOptions& options);
  void fill(const at::Tensor& tensor);

 private:
  at::Tensor pool_;
  std::int64_t fills_ = 0;
};

/// How far a result is from an exact one. A NaN in the result makes both infinite.
struct Difference {
  double largest = 0;  // as a share of the largest exact value
  double rms = 0;
};
Difference difference(const at::Tensor& result, const at::Tensor& exact);

/// The largest `Difference::largest` that rounding explains in the given type.
double rounding_tolerance(at::ScalarType type);

/// Throws unless rounding in `type` explains the error of what is `found`, on any device.
void require_right(const std::string& what, const at::Tensor& found, const at::Tensor& exact,
                   at::ScalarType type);

}  // namespace headwise::bench
