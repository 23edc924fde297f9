// The flash backend on a GPU: what lies between tensors and the CUDA kernel, and its corners.
#include "headwise/headwise.h"
#include "ops/autocast.h"
#include "ops/random_case.h"
#include "support/sample.h"

namespace headwise::test {
namespace {

class CudaFlash : public OnDevice {
 protected:
  static at::Tensor halves(at::IntArrayRef sizes) { return random(sizes).to(at::kHalf); }
};
HEADWISE_ON_THE_CUDA_KERNEL(CudaFlash);

TEST_P(CudaFlash, MatchesFloat64ForRandomShapesStridesAndOptions) {
  for (const unsigned seed : sampled_seeds(120)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    RandomCase c(seed, device(), seed % 10 == 0 ? 200 : 70,
                 seed % 2 == 0 ? at::kHalf : at::kBFloat16);
    c.options.backend(Backend::Flash);
    c.check(seed % 3 == 0 ? attention_and_lse : attention);
    if (seed % 8 == 2) {
      c.check(tangent_of_attention);
    }
  }
}

TEST_P(CudaFlash, SaysWhyItDeclines) {
  const auto attend = [](const at::Tensor& x) { return [=] { attention(x, x, x, options()); }; };
  EXPECT_TRUE(refuses(attend(random({4, 8})), {"flash", "bfloat16 or float16", "Float"}));
  EXPECT_TRUE(refuses(attend(halves({4, 129})), {"up to 128", "129"}));
}

TEST_P(CudaFlash, TakesScoresThatAreHugeAndOffsetsThatAreFar) {
  const at::Tensor x = random({70, 16}).to(at::kBFloat16);
  const auto matches = [&](const at::Tensor& q, AttentionOptions with) {
    const at::Tensor out = attention(q, q, x, with);
    const at::Tensor wide = q.to(at::kDouble);
    return close(out, attention(wide, wide, x.to(at::kDouble), with.backend(Backend::Reference)),
                 0.02);
  };
  EXPECT_TRUE(matches(x * 1e10, options().causal(true)));
  EXPECT_TRUE(matches(x, options().scale(1e30)));
  EXPECT_TRUE(matches(x, options().scale(0).causal(true)));
  EXPECT_TRUE(matches(x, options().softcap(1e30)));
  for (const std::int64_t offset : {-(1LL << 48), 1LL << 48}) {
    EXPECT_TRUE(matches(x, options().causal(true).query_offset(offset)));
    EXPECT_TRUE(matches(x, options().window(9).query_offset(offset).key_mask(x.select(1, 0) > 0)));
  }
}

TEST_P(CudaFlash, TakesMoreSequencesThanAGridsShortSides) {
  if (!is_sampled(0)) {
    GTEST_SKIP() << "slow on the emulator, and not in this sample";
  }
  const at::Tensor v = halves({70'000, 1, 8});
  EXPECT_TRUE(close(attention(v, v, v, options()), v, 0));
}

TEST_P(CudaFlash, GivesAFusedModuleItsGradientsWithoutACopy) {
  MultiHeadAttention module(MultiHeadAttentionOptions(32, 4).num_kv_heads(2));
  module->to(device());
  const at::Tensor x = random({2, 40, 32}).requires_grad_();
  const auto results = [&](Backend backend) {
    return with_gradients(module(x, options().causal(true).backend(backend)), x.detach(), {x});
  };
  const std::vector<at::Tensor> expected = results(Backend::Reference);
  const ops::AutocastScope autocast(at::kCUDA, at::kHalf);
  std::vector<at::Tensor> actual;
  for (const char* copy : {"aten::clone", "aten::cat"}) {
    EXPECT_TRUE(calls_of(copy, [&] { actual = results(Backend::Flash); }).empty()) << copy;
  }
  EXPECT_TRUE(close(actual[0], expected[0], 4e-3));
  EXPECT_TRUE(close(actual[1], expected[1], 4e-3));
}

}  // namespace
}  // namespace headwise::test
