#include "support/testing.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <fstream>
#include <random>

#include "gpu/runtime.h"
#include "kernel/cuda/attention.h"
#include "ops/profile.h"

namespace headwise::test {

testing::AssertionResult close(const at::Tensor& actual, const at::Tensor& expected,
                               double tolerance) {
  if (!actual.defined()) {
    return testing::AssertionFailure() << "the tensor is undefined";
  }
  if (actual.sizes() != expected.sizes()) {
    return testing::AssertionFailure()
           << c10::str("shape ", actual.sizes(), " instead of ", expected.sizes());
  }
  const at::Tensor errors =
      (actual.to(at::kCPU, at::kDouble) - expected.to(at::kCPU, at::kDouble)).abs();
  if (errors.le(tolerance).all().item<bool>()) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "off by " << errors.max().item<double>() << ", over " << tolerance
         << (actual.numel() <= 16 ? c10::str(":\n", actual) : "");
}

testing::AssertionResult holds(const at::Tensor& actual, const std::vector<double>& expected,
                               double tolerance) {
  return close(actual.defined() ? actual.flatten() : actual, at::tensor(expected), tolerance);
}

testing::AssertionResult refuses(const std::function<void()>& action,
                                 std::initializer_list<std::string_view> words) {
  try {
    action();
  } catch (const c10::Error& error) {
    for (const std::string_view word : words) {
      if (error.msg().find(word) == std::string::npos) {
        return testing::AssertionFailure() << '"' << word << "\" is not in: " << error.msg();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

std::vector<at::Tensor> with_gradients(const at::Tensor& output, const at::Tensor& grad_out,
                                       const std::vector<at::Tensor>& inputs) {
  std::vector<at::Tensor> results =
      torch::autograd::grad({output}, inputs, {grad_out.to(output.device(), output.scalar_type())});
  results.insert(results.begin(), output.detach());
  return results;
}

std::vector<std::vector<std::int64_t>> calls_of(std::string_view name,
                                                const std::function<void()>& work,
                                                std::size_t argument) {
  static std::function<void(const at::RecordFunction&)> note;  // a callback cannot capture
  std::vector<std::vector<std::int64_t>> calls;
  note = [&](const at::RecordFunction& call) {
    if (call.name() == name) {
      calls.push_back(call.inputs()[argument].toTensor().sizes().vec());
    }
  };
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback([](const at::RecordFunction& call) {
                                   note(call);
                                   return std::unique_ptr<at::ObserverContext>();
                                 }).needsInputs(true));
  const auto remove = c10::make_scope_exit([&] { at::removeCallback(handle); });
  work();
  return calls;
}

std::ostream& operator<<(std::ostream& stream, const Setting& setting) {
  return stream << c10::DeviceTypeName(setting.device, /*lower_case=*/true) << '_'
                << backend_name(setting.backend);
}

void OnDevice::SetUp() {
  if (device().is_cuda() && at::getNumGPUs() == 0) {
    GTEST_SKIP() << "no GPU";
  }
  if (is_cuda_kernel() && !(kernel::cuda::is_built() && gpu::has_bfloat16({at::kCUDA, 0}))) {
    GTEST_SKIP() << "the CUDA kernel is not built, or the GPU is too old for it";
  }
  torch::manual_seed(0);
}

KernelsWin::KernelsWin(at::Device gpu) : gpu_(gpu) {
  ops::Profile profile;
  for (std::size_t kind = 0; kind < ops::kCallKinds.size(); ++kind) {
    for (const std::int64_t width : ops::kProfiledWidths) {
      for (const std::int64_t length : ops::kProfiledLengths) {
        profile.rows.push_back({{static_cast<ops::CallKind>(kind), width, length}, {1, 2}, {1, 2}});
      }
    }
  }
  for (std::size_t layer = 0; layer < ops::kGpuLayers.size(); ++layer) {
    profile.layers.push_back({static_cast<ops::GpuLayer>(layer), 1, 2});
  }
  ops::use_profile(gpu, std::make_shared<ops::Profile>(profile));
}

KernelsWin::~KernelsWin() { ops::use_profile(gpu_, nullptr); }

ScratchFolder::ScratchFolder()
    : path_(std::filesystem::temp_directory_path() /
            c10::str("headwise-test-", std::random_device()())) {
  std::filesystem::create_directory(path_);
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path ScratchFolder::write(const std::string& name, std::string_view bytes) const {
  std::filesystem::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << bytes;
  return path_ / name;
}

TEST(Checks, CanFail) {
  EXPECT_TRUE(holds(at::ones({2}), {1, 1}));
  EXPECT_FALSE(holds(at::ones({2}), {1, 1.001}));
  EXPECT_FALSE(holds(at::ones({2}), {1}));
  EXPECT_FALSE(holds(at::full({1}, kNaN), {1}));
  EXPECT_FALSE(refuses([] {}, {}));
  EXPECT_FALSE(refuses([] { TORCH_CHECK(false, "one thing"); }, {"another"}));
}

}  // namespace headwise::test
