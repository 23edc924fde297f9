#include "train/cuda_graph.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "support/testing.h"

namespace headwise::test {
namespace {

class CudaGraphs : public OnDevice {
 protected:
  /// `step` as a graph whose next call is the capture.
  static std::function<void()> warmed_up(const std::function<void()>& step) {
    const auto graphs =
        std::make_shared<train::CudaGraphs>(at::Device(at::kCUDA, 0), /*required=*/true);
    std::function<void()> graph = [=] { graphs->run(0, step); };
    for (int call = 0; call < 3; ++call) {
      graph();
    }
    return graph;
  }
};
HEADWISE_ON_A_GPU(CudaGraphs);
HEADWISE_ON_THE_CUDA_KERNEL(CudaGraphs);

TEST_P(CudaGraphs, CaptureAttentionWithAnyOptionAndFollowItsInputs) {
  const std::int64_t length = is_cuda_kernel() ? 150 : 1030;  // past a block
  const at::Tensor x = random({1, 2, length, 8}).to(at::kHalf).requires_grad_();
  const at::Tensor segments = at::zeros({1, length}, at::device(device()).dtype(at::kLong));
  const at::Tensor real = segments == 0;
  const at::Tensor ranges = at::zeros({1, 1, length, 2, 2}, segments.options());
  const AttentionOptions causal = options().causal(true);
  for (const AttentionOptions& with :
       {AttentionOptions(causal).window(40), AttentionOptions(causal).key_mask(real),
        AttentionOptions(causal).segments(segments),
        options()
            .key_ranges(ranges)
            .relative_bias(random({2, 9}))
            .segments(segments)
            .query_segments(segments),
        AttentionOptions(causal).segments(segments).alibi(floats({0.1, 0.2})).softcap(3)}) {
    const auto both_passes = [&] {
      return at::stack(with_gradients(attention(x, x, x, with), x.detach(), {x}));
    };
    at::Tensor results;
    const std::function<void()> graph = warmed_up([&] { results = both_passes(); });
    graph();
    x.detach().normal_();
    segments.copy_((random({1, length}) > 2).cumsum(1));
    ranges.random_(length);
    real.copy_(random({1, length}) > -1);
    graph();
    const at::Tensor expected = both_passes();
    EXPECT_TRUE(close(results, expected, expected.abs().max().item<double>() / 256));
  }
}

class LargeCudaGraphs : public CudaGraphs {};
HEADWISE_ON_A_GPU(LargeCudaGraphs);

TEST_P(LargeCudaGraphs, CaptureACallThatGoesToCudnnWhereLibTorchPrefersIt) {
  const at::Tensor x = random({8, 4, 512, 128}).to(at::kHalf).requires_grad_();
  const auto both_passes = [&] {
    return at::stack(with_gradients(attention(x, x, x, options().causal(true)), x.detach(), {x}));
  };
  at::Tensor results;
  const std::function<void()> graph = warmed_up([&] { results = both_passes(); });
  graph();
  x.detach().normal_();
  graph();
  const at::Tensor expected = both_passes();
  EXPECT_TRUE(close(results, expected, expected.abs().max().item<double>() / 256));
}

TEST_P(CudaGraphs, LeaveTheGpuUsableWhenTheCapturedStepThrows) {
  const at::Tensor count = at::zeros({}, device());
  const std::vector<std::function<void()>> faults{[] { TORCH_CHECK(false, "a fault in the step"); },
                                                  [&] { count.item<double>(); }};
  for (const std::function<void()>& fault : faults) {
    count.zero_();
    bool faulty = false;
    const std::function<void()> graph = warmed_up([&] {
      count.add_(at::rand_like(count) < 2);
      if (faulty) {
        fault();
      }
    });
    faulty = true;
    EXPECT_TRUE(refuses(graph, {&fault == faults.data() ? "a fault in the step" : "capturing"}));
    EXPECT_TRUE(holds(count + (at::rand_like(count) > 2), {3}));
    faulty = false;
    graph();
    graph();
    EXPECT_TRUE(holds(count, {5}));
  }
}

TEST_P(CudaGraphs, ThatAreOptionalGiveWayToAStepThatCannotBeCaptured) {
  const at::Tensor count = at::zeros({}, device());
  train::CudaGraphs graphs({at::kCUDA, 0}, /*required=*/false);
  for (int step = 0; step < 6; ++step) {
    graphs.run(0, [&] { count.add_(1).item<double>(); });
  }
  EXPECT_TRUE(holds(count, {6}));
  EXPECT_NE(graphs.why_none().value_or("").find("capturing"), std::string::npos);
}

TEST_P(CudaGraphs, OfSeveralShapesAndRunsHoldTheirTemporariesOnce) {
  constexpr std::int64_t kBytes = 64 << 20;
  const auto reserved = [] { return at::accelerator::getDeviceStats(0).reserved_bytes[0]; };
  const at::Tensor total = at::zeros({}, device());
  c10::getDeviceAllocator(at::kCUDA)->emptyCache();
  const std::int64_t before = reserved().current;
  for (int run = 0; run < 2; ++run) {
    train::CudaGraphs graphs({at::kCUDA, 0}, /*required=*/true);
    int calls = 0;
    for (const std::int64_t shape : {1, 1, 1, 1, 1, 2, 1, 2, 1, 2}) {
      graphs.run(shape, [&] {
        ++calls;
        total.add_(at::full({kBytes / 4}, shape, total.options())[0]);
      });
    }
    EXPECT_EQ(calls, 7);  // four to warm up, and three captures
    EXPECT_LT(reserved().current - before, kBytes * 3 / 2);
  }
  EXPECT_TRUE(holds(total, {26}));
}

}  // namespace
}  // namespace headwise::test
