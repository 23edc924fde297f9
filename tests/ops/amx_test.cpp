// The bfloat16 calls that `Auto` leaves to LibTorch on a CPU with AMX.
#include "ops/attention/backends/torch_plan.h"
#include "ops/random_case.h"

namespace headwise::test {
namespace {

at::Tensor heads_of(std::int64_t tokens, std::int64_t width, std::int64_t heads = 2) {
  return at::randn({1, heads, tokens, width}, at::kBFloat16);
}

/// Also holds `Auto` to the answer.
bool suits_amx(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
               const AttentionOptions& options = {}) {
  const bool suits = ops::suits_amx(ops::checked_call("test", q, k, v, options));
  EXPECT_EQ(choose_backend(q, k, v, options).backend,
            suits && ops::has_amx() ? Backend::Torch : Backend::Flash);
  return suits;
}

bool suits_amx(const at::Tensor& x, const AttentionOptions& options = {}) {
  return suits_amx(x, x, x, options);
}

TEST(Amx, TakesOnlyLargeCalls) {
  EXPECT_TRUE(suits_amx(heads_of(256, 64)));
  EXPECT_FALSE(suits_amx(heads_of(64, 256)));
  EXPECT_FALSE(suits_amx(heads_of(1024, 16)));
  EXPECT_FALSE(suits_amx(heads_of(256, 64), AttentionOptions().causal(true)));
  EXPECT_TRUE(suits_amx(heads_of(1024, 64), AttentionOptions().causal(true)));
}

TEST(Amx, NeedsLargerCallsToTrain) {
  const at::Tensor narrow = heads_of(1024, 64).requires_grad_();
  EXPECT_FALSE(suits_amx(narrow));
  EXPECT_TRUE(suits_amx(heads_of(1024, 128).requires_grad_()));
  const at::NoGradGuard no_gradients;
  EXPECT_TRUE(suits_amx(narrow));
}

TEST(Amx, DecodesOnlyWithoutGroupedHeads) {
  const at::Tensor cache = heads_of(256, 64);
  const auto causal = AttentionOptions().causal(true);
  EXPECT_TRUE(suits_amx(heads_of(1, 64), cache, cache, causal));
  EXPECT_FALSE(suits_amx(heads_of(1, 64, /*heads=*/8), cache, cache, causal));
}

TEST(Amx, LeavesWhatLibTorchHasNoFlagFor) {
  const at::Tensor x = heads_of(1024, 64);
  EXPECT_FALSE(suits_amx(x.to(at::kFloat)));
  EXPECT_FALSE(suits_amx(x.to(at::kHalf)));
  EXPECT_FALSE(suits_amx(x, x, heads_of(1024, 32)));
  for (const AttentionOptions& options :
       {AttentionOptions().window(100), AttentionOptions().dropout(0.1),
        AttentionOptions().softcap(30), AttentionOptions().causal(true).query_offset(5),
        AttentionOptions().key_mask(at::ones({1, 1024}, at::kBool))}) {
    EXPECT_FALSE(suits_amx(x, options));
  }
  EXPECT_EQ(choose_backend(x, x, x, AttentionOptions().backend(Backend::Flash)).backend,
            Backend::Flash);
}

// LibTorch packs keys and values in pairs, so these sizes are odd.
TEST(Amx, AgreesWithFloat64) {
  at::manual_seed(0);
  for (const bool causal : {false, true}) {
    RandomCase c({1, 2, 1, 1019, 1019, 129, 129}, at::kCPU, at::kBFloat16);
    c.options.causal(causal);
    ASSERT_TRUE(suits_amx(c.q, c.k, c.v, c.options));
    c.check(attention);
  }
}

TEST(Amx, KeepsANaNToItsQueryAndReadsNothingAroundTheCache) {
  at::manual_seed(0);
  const at::Tensor cache = at::full({1, 2, 300, 80}, kNaN, at::kBFloat16);
  const at::Tensor keys = cache.narrow(2, 0, 257).narrow(3, 0, 65).normal_();
  for (const std::int64_t queries : {1, 129}) {
    const at::Tensor q = heads_of(queries, 65);
    q[0][1][0][3] = kNaN;
    ASSERT_TRUE(suits_amx(q, keys, keys));
    const at::Tensor out = attention(q, keys, keys);
    EXPECT_TRUE(out.isnan().equal(q.isnan().any(3, /*keepdim=*/true).expand_as(out)));
    const at::Tensor exact = keys.to(at::kDouble);
    EXPECT_TRUE(
        close(out.nan_to_num(), attention(q.to(at::kDouble), exact, exact).nan_to_num(), 0x1p-7));
  }
}

}  // namespace
}  // namespace headwise::test
