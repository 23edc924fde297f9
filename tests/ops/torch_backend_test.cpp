// The torch backend's plans for a GPU, run on the CPU against a stand-in for CUDA's kernels.
#include "ops/torch_backend.h"

#include <set>

#include "ops/random_case.h"

namespace headwise::test {
namespace {

using ops::Band;
using ops::FusedKernel;

constexpr ops::Abilities kHopper{.cuda = true, .ampere = true, .block_queries = 32};
constexpr ops::Abilities kTuring{.cuda = true, .ampere = false, .block_queries = 32};

void expect_aligned_rows(const at::Tensor& x) {
  EXPECT_EQ(x.dim(), 4);
  EXPECT_GT(x.numel(), 0);
  EXPECT_TRUE(x.stride(3) == 1 || x.size(3) == 1);
  EXPECT_EQ(x.storage_offset() * x.element_size() % 16, 0);
  for (std::int64_t dim = 0; dim < 3; ++dim) {
    EXPECT_EQ(x.stride(dim) * x.element_size() % 16, 0) << "dimension " << dim;
  }
}

/// Fails the test on anything that docs/gpu.md says a CUDA kernel refuses or gets wrong.
void expect_no_trap(const ops::FusedCall& call, const ops::Abilities& gpu) {
  for (const at::Tensor& x : {call.q, call.k, call.v}) {
    expect_aligned_rows(x);
    EXPECT_EQ(x.size(3) * x.element_size() % 16, 0);
    EXPECT_EQ(std::count(x.strides().begin(), x.strides().end(), 0), 0);
  }
  EXPECT_TRUE(gpu.ampere || call.q.scalar_type() != at::kBFloat16);
  if (call.mask.defined()) {
    expect_aligned_rows(call.mask);
    EXPECT_EQ(call.kernel, FusedKernel::Efficient);
    EXPECT_EQ(call.mask.scalar_type(), call.q.scalar_type());
    EXPECT_FALSE(call.causal);
    EXPECT_FALSE(call.mask.isneginf().all(-1).any().item<bool>());
  }
  if (call.kernel == FusedKernel::Efficient) {
    EXPECT_EQ(call.q.size(1), call.k.size(1));
    return;
  }
  EXPECT_TRUE(gpu.ampere && call.q.element_size() == 2);
  EXPECT_EQ(call.q.size(3), call.v.size(3));
  if (call.kernel == FusedKernel::Default) {  // may be cuDNN
    EXPECT_TRUE(call.dropout == 0 && call.q.size(2) == call.k.size(2) && call.q.size(3) <= 128);
  }
}

/// What the kernels compute: only FlashAttention's causal flag is bottom-right.
at::Tensor as_cuda_would(const ops::FusedCall& call) {
  const auto wide = [&](const at::Tensor& x) {
    return x.to(at::kFloat).repeat_interleave(call.q.size(1) / x.size(1), 1);
  };
  at::Tensor scores = wide(call.q).matmul(wide(call.k).mT()) * call.scale;
  if (call.mask.defined()) {
    scores = scores + call.mask;
  }
  if (call.causal) {
    const std::int64_t diagonal =
        call.kernel == FusedKernel::Flash ? call.k.size(2) - call.q.size(2) : 0;
    scores = scores + at::full_like(scores, -kInfinity).triu(diagonal + 1);
  }
  return scores.softmax(-1).matmul(wide(call.v)).to(call.q.scalar_type());
}

RandomCase::Attend on(const ops::TorchDevice& device) {
  return [=](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
             const AttentionOptions& options) {
    return ops::torch_attention(ops::checked_call("attention", q, k, v, options), device);
  };
}

TEST(TorchBackend, GpuPlansAvoidEveryTrapAndMatchFloat64) {
  std::set<FusedKernel> used;
  for (unsigned seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const ops::Abilities gpu = seed % 5 == 0 ? kTuring : kHopper;
    RandomCase c(seed, at::kCPU, 70, std::array{at::kFloat, at::kBFloat16, at::kHalf}[seed % 3]);
    c.options.dropout(0);
    c.check(on({gpu, [&](const ops::FusedCall& call) {
                  used.insert(call.kernel);
                  expect_no_trap(call, gpu);
                  return as_cuda_would(call);
                }}));
  }
  EXPECT_EQ(used.size(), 3);
}

TEST(TorchBackend, CommonCasesReachAKernelWithNoCopyAndNoMask) {
  struct Common {
    at::ScalarType type;
    std::int64_t queries, kv_heads;
    double dropout;
    FusedKernel kernel;
  };
  for (const Common& common : {Common{at::kBFloat16, 100, 4, 0, FusedKernel::Default},
                               Common{at::kBFloat16, 100, 2, 0, FusedKernel::Default},
                               Common{at::kBFloat16, 100, 4, 0.2, FusedKernel::Flash},
                               Common{at::kHalf, 1, 2, 0, FusedKernel::Flash},
                               Common{at::kHalf, 7, 2, 0, FusedKernel::Flash},
                               Common{at::kFloat, 100, 4, 0.2, FusedKernel::Efficient}}) {
    const at::Tensor q = at::zeros({2, common.queries, 4, 64}, common.type).transpose(1, 2);
    const at::Tensor k = at::zeros({2, 100, common.kv_heads, 64}, common.type).transpose(1, 2);
    int calls = 0;
    const at::Tensor out =
        on({kHopper, [&](const ops::FusedCall& call) {
              ++calls;
              expect_no_trap(call, kHopper);
              EXPECT_EQ(call.kernel, common.kernel);
              EXPECT_EQ(call.dropout, common.dropout);
              EXPECT_FALSE(call.mask.defined());
              EXPECT_TRUE(call.k.is_same(k) && call.v.is_same(k));
              return call.q;
            }})(q, k, k, AttentionOptions().causal(true).dropout(common.dropout));
    EXPECT_EQ(calls, 1);
    EXPECT_TRUE(out.is_same(q));
  }
}

TEST(TorchBackend, BlocksCoverOnlyTheKeysThatTheyCanSee) {
  const at::Tensor x = at::randn({1, 1, 640, 8});
  const at::Tensor segments = at::arange(640).floor_divide(40).view({1, -1});
  for (const AttentionOptions& options :
       {AttentionOptions().causal(true).window(49), AttentionOptions().segments(segments)}) {
    std::int64_t most_keys = 0;
    on({kHopper, [&](const ops::FusedCall& call) {
          most_keys = std::max(most_keys, call.k.size(2));
          return call.q;
        }})(x, x, x, options);
    EXPECT_EQ(most_keys, 80);
  }
}

TEST(TorchPlan, KeepsWideHeadsFromKernelsThatCannotTakeThem) {
  const auto kernel_for = [](std::int64_t width) {
    return ops::make_plan({.type = at::kHalf, .key_width = width, .value_width = width}, kHopper)
        .kernel;
  };
  EXPECT_EQ(kernel_for(128), FusedKernel::Default);
  EXPECT_EQ(kernel_for(129), FusedKernel::Flash);
  EXPECT_EQ(kernel_for(264), FusedKernel::Efficient);
}

TEST(TorchPlan, NeverRepeatsABlockWithAKernelsOwnDropout) {
  const ops::Plan plan =
      ops::make_plan({.queries = 99, .keys = 99, .band = Band::Other, .dropout = true}, kHopper);
  EXPECT_TRUE(plan.in_blocks);
  EXPECT_EQ(plan.kernel, FusedKernel::None);
}

}  // namespace
}  // namespace headwise::test
