// A fixture for each SIMD target that this CPU has, and threads for the kernels.
#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <limits>
#include <thread>
#include <vector>

#include "kernel/cpu/machine.h"

namespace headwise::kernel::test {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

inline Workers threads(std::int64_t workers) {
  return {workers, [workers](std::int64_t tasks, const Workers::Task& task) {
            std::vector<std::jthread> pool(std::min(workers, tasks));
            for (std::int64_t first = 0; first < std::ssize(pool); ++first) {
              pool[first] = std::jthread([=, &task] {
                for (std::int64_t i = first; i < tasks; i += workers) {
                  task(i);
                }
              });
            }
          }};
}

/// As many workers, of whom one does it all, last task first.
inline Workers backwards(std::int64_t workers) {
  return {workers, [](std::int64_t tasks, const Workers::Task& task) {
            while (tasks > 0) {
              task(--tasks);
            }
          }};
}

class Kernel : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_STREQ(simd_target(), hwy::TargetName(GetParam()));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

}  // namespace headwise::kernel::test
