// An option that a fast path has never heard of must not be ignored by it.
#include "kernel/cpu/attention/attention.h"
#include "kernel/cuda/attention.h"
#include "ops/attention/backends/backends.h"
#include "ops/attention/backends/kernel_inputs.h"
#include "ops/attention/backends/torch_plan.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

constexpr auto kMadeUp = static_cast<ops::Feature>(31);  // NOLINT(*EnumCastOutOfRange)

ops::Call with_made_up_feature(ops::Call call) {
  call.features.add(kMadeUp);
  return call;
}

class MadeUpFeature : public OnDevice {};
HEADWISE_ON_EVERY_DEVICE(MadeUpFeature);

TEST_P(MadeUpFeature, IsDeclinedByEveryBackendsFastPath) {
  const at::Tensor x = at::zeros({1, 2, 1024, 64}, at::device(device()).dtype(at::kHalf));
  for (const AttentionOptions& options :
       {AttentionOptions(), AttentionOptions().causal(true),
        AttentionOptions().key_mask(at::ones({1, 1024}, at::device(device()).dtype(at::kBool)))}) {
    const ops::Call known = ops::checked_call("attention", x, x, x, options);
    const ops::Call call = with_made_up_feature(known);
    EXPECT_NE(ops::make_plan(known).kernel, ops::FusedKernel::None);
    EXPECT_EQ(ops::make_plan(call).kernel, ops::FusedKernel::None);
    EXPECT_TRUE(refuses([&] { ops::choose(call, Backend::Flash); }, {"all the options"}));
    EXPECT_NE(ops::choose(call, Backend::Auto).backend, Backend::Flash);
    EXPECT_TRUE(call.may_hide_a_whole_row());
  }
}

TEST(MadeUpFeatureInTheCudaKernel, TakesTheGeneralVariant) {
  using kernel::cuda::Options;
  EXPECT_EQ(kernel::cuda::options_of({.features = {}}), Options::Plain);
  EXPECT_EQ(kernel::cuda::options_of({.features = {kMadeUp}}), Options::All);
}

TEST(MadeUpFeatureOnACpu, IsNotLeftToAmx) {
  const at::Tensor x = at::zeros({1, 2, 1024, 64}, at::kBFloat16);
  const ops::Call call = ops::checked_call("attention", x, x, x, {});
  EXPECT_TRUE(ops::suits_amx(call));
  EXPECT_FALSE(ops::suits_amx(with_made_up_feature(call)));
}

TEST(MadeUpFeatureOnACpu, KeepsSmallHeadsOutOfTheLanes) {
  constexpr std::int64_t kHeads = 256;
  const at::Tensor x = at::zeros({kHeads, 1, 4, 4});
  const auto tasks_for = [&](const ops::Call& call) {
    std::int64_t count = 0;
    ops::KernelInputs inputs;
    kernel::forward(inputs.problem(call), {},
                    {1, [&](std::int64_t tasks, const auto& /*task*/) { count = tasks; }});
    return count;
  };
  const ops::Call call = ops::checked_call("attention", x, x, x, {});
  EXPECT_EQ(tasks_for(call), kHeads / kernel::vector_lanes());
  EXPECT_EQ(tasks_for(with_made_up_feature(call)), kHeads);
}

}  // namespace
}  // namespace headwise::test
