// What the tests share: fixtures for each device and backend, and checks on tensors and errors.
#pragma once

#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <torch/types.h>
#include <torch/utils.h>

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <limits>

#include "headwise/ops/attention.h"

namespace headwise::test {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Same shape, and no element further than `tolerance` from the expected one. NaN fails.
testing::AssertionResult close(const at::Tensor& actual, const at::Tensor& expected,
                               double tolerance = 1e-5);

/// The same for the flattened tensor.
testing::AssertionResult holds(const at::Tensor& actual, const std::vector<double>& expected,
                               double tolerance = 1e-5);

/// `action` throws c10::Error, with each of `words` in its message.
testing::AssertionResult refuses(const std::function<void()>& action,
                                 std::initializer_list<std::string_view> words);

/// `output`, then the gradient of `(output * grad_out).sum()` for each input.
std::vector<at::Tensor> with_gradients(const at::Tensor& output, const at::Tensor& grad_out,
                                       const std::vector<at::Tensor>& inputs);

/// The sizes of one tensor argument, for each call that `work` makes of the operator `name`.
std::vector<std::vector<std::int64_t>> calls_of(std::string_view name,
                                                const std::function<void()>& work,
                                                std::size_t argument = 0);

struct Setting {
  at::DeviceType device = at::kCPU;
  Backend backend = Backend::Auto;
};
std::ostream& operator<<(std::ostream& stream, const Setting& setting);

/// A test that is seeded, and is skipped if its device is absent.
class OnDevice : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override;

  static at::Device device() { return GetParam().device; }
  static bool is_cuda_kernel() {
    return device().is_cuda() && GetParam().backend == Backend::Flash;
  }
  static AttentionOptions options() { return AttentionOptions().backend(GetParam().backend); }
  static at::Tensor random(at::IntArrayRef sizes) { return at::randn(sizes).to(device()); }
  static at::Tensor floats(const std::vector<double>& values) {
    return at::tensor(values).to(device(), at::kFloat);
  }
  static at::Tensor flags(const std::vector<double>& values) { return floats(values) != 0; }
};

#define HEADWISE_ON_EVERY_DEVICE(Suite)                                                       \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values(Setting{at::kCPU}, Setting{at::kCUDA}), \
                           testing::PrintToStringParamName())

#define HEADWISE_ON_A_GPU(Suite)                                                           \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values(Setting{at::kCUDA, Backend::Torch}), \
                           testing::PrintToStringParamName())

#define HEADWISE_ON_EVERY_BACKEND(Suite)                                                         \
  INSTANTIATE_TEST_SUITE_P(                                                                      \
      On, Suite,                                                                                 \
      testing::Values(Setting{at::kCPU, Backend::Reference}, Setting{at::kCPU, Backend::Flash},  \
                      Setting{at::kCPU, Backend::Torch}, Setting{at::kCUDA, Backend::Reference}, \
                      Setting{at::kCUDA, Backend::Torch}),                                       \
      testing::PrintToStringParamName())

/// It takes only 16-bit inputs, so the suites above leave it out.
#define HEADWISE_ON_THE_CUDA_KERNEL(Suite)                                                       \
  INSTANTIATE_TEST_SUITE_P(OnKernel, Suite, testing::Values(Setting{at::kCUDA, Backend::Flash}), \
                           testing::PrintToStringParamName())

/// Until the end of the scope, `gpu` has a profile in which every kernel of ours has won.
class KernelsWin {
 public:
  explicit KernelsWin(at::Device gpu);
  ~KernelsWin();
  KernelsWin(const KernelsWin&) = delete;
  KernelsWin& operator=(const KernelsWin&) = delete;

 private:
  at::Device gpu_;
};

/// An empty folder that is removed at the end of the scope.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }
  /// Writes a file in the folder and returns its path.
  std::filesystem::path write(const std::string& name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

}  // namespace headwise::test
