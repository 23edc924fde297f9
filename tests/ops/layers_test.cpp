// What the kernel does for the layers around attention, against LibTorch in float64.
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>

#include <atomic>

#include "ops/cpu.h"
#include "ops/layers/gelu.h"
#include "ops/layers/linear.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

/// Dense, transposed, strided and expanded, all 33 wide.
std::vector<at::Tensor> every_layout() {
  return {at::randn({3, 9, 33}), at::randn({33, 20}).t(), at::randn({9, 66}).slice(1, 0, {}, 2),
          at::randn({33}).expand({9, 33})};
}

void expect_equal_derivatives(const at::Tensor& out, const at::Tensor& exact,
                              const std::vector<at::Tensor>& inputs) {
  const auto derivatives = [&](const at::Tensor& y, const at::Tensor& grad_out, bool twice) {
    std::vector<at::Tensor> results = torch::autograd::grad(
        {y}, inputs, {grad_out.to(y.dtype())}, /*retain_graph=*/true, /*create_graph=*/twice);
    if (twice) {
      results = torch::autograd::grad({results[0].sin().mean()}, {inputs.back()}, {}, true);
    }
    return results;
  };
  EXPECT_TRUE(close(out, exact));
  const at::Tensor dense = at::randn(out.sizes());
  for (const at::Tensor& grad_out :
       {dense, dense.mT().contiguous().mT(), dense[0].expand_as(out)}) {
    for (const bool twice : {false, true}) {
      const auto expected = derivatives(exact, grad_out, twice);
      const auto actual = derivatives(out, grad_out, twice);
      for (std::size_t i = 0; i < actual.size(); ++i) {
        EXPECT_TRUE(close(actual[i], expected[i])) << "input " << i << ", twice " << twice;
      }
    }
  }
}

TEST(Layers, LinearMatchesFloat64) {
  torch::manual_seed(0);
  const at::Tensor weight = (at::randn({70, 33}) / 6).requires_grad_();
  const at::Tensor bias = at::randn({140}).slice(0, 0, {}, 2).requires_grad_();
  for (const at::Tensor& x : every_layout()) {
    x.requires_grad_();
    expect_equal_derivatives(
        ops::linear_in_kernel(x, weight, bias),
        at::linear(x.to(at::kDouble), weight.to(at::kDouble), bias.to(at::kDouble)),
        {x, bias, weight});
  }
}

TEST(Layers, GeluMatchesFloat64) {
  torch::manual_seed(0);
  for (const at::Tensor& x : every_layout()) {
    x.requires_grad_();
    expect_equal_derivatives(ops::gelu(x), at::gelu(x.to(at::kDouble)), {x});
  }
}

TEST(Workers, RunEachTaskOnceAlsoInsideAParallelRegion) {
  const auto counts_are_one = [](std::int64_t tasks) {
    std::vector<std::atomic<int>> counts(tasks);
    ops::torch_workers().run(tasks, [&](std::int64_t task) { ++counts.at(task); });
    return std::all_of(counts.begin(), counts.end(), [](int count) { return count == 1; });
  };
  for (const std::int64_t tasks : {0, 1, 2, 3, 1001}) {
    EXPECT_TRUE(counts_are_one(tasks)) << tasks;
    at::parallel_for(
        0, 2, 1, [&](std::int64_t, std::int64_t) { EXPECT_TRUE(counts_are_one(tasks)) << tasks; });
  }
}

}  // namespace
}  // namespace headwise::test
