// A drawn case on the device, and its check against float64.
#pragma once

#include "cuda/device.h"
#include "kernel/case.h"
#include "kernel/cuda/attention.h"
#include "kernel/oracle.h"

namespace headwise::kernel::test {

class DeviceCase {
 public:
  /// Copies a case whose inputs are float32 to the device, and rounds them to `type` on both sides.
  /// On the device, padding holds NaN, and so does all that the kernel should write.
  /// With a `token_step`, the rows of one token lie that many elements after the last one's.
  DeviceCase(Case& drawn, Element type, int capability, std::int64_t token_step = 0);

  void forward() const { cuda::forward(arguments_, nullptr); }
  /// Runs both passes.
  Expected run() const;
  /// Each result's RMS error must be within twice that of the formula computed in the same type.
  void check() const;

 private:
  Input rounded_copy(const Input& x, const Sizes& n, bool is_padded);
  Input copy_of_scores(const Input& x);
  cuda::Rows placed(const std::vector<std::uint16_t>& bits, const Sizes& n);
  cuda::Rows unwritten(const Sizes& n);
  std::vector<double> read(const cuda::Rows& rows, const Sizes& n) const;

  Case& drawn_;
  Element type_;
  std::int64_t token_step_;
  device::Memory memory_;
  std::uint16_t* unused_gap_ = nullptr;  // after the first token's rows, if there is a step
  cuda::Arguments arguments_;
};

}  // namespace headwise::kernel::test
