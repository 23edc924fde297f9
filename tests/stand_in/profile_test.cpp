// How `Auto` follows a GPU's profile. The times here are made up.
#include "bench/layer_tuning.h"
#include "bench/tuning.h"
#include "io/json.h"
#include "ops/layers/activation.h"
#include "stand_in/stand_in.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

using ops::CallKind;

class StandInProfile : public testing::Test {
 protected:
  static constexpr ops::Milliseconds kWin{.flash = 1, .torch = 2};
  static constexpr ops::Milliseconds kLoss{.flash = 2, .torch = 1};

  void TearDown() override { ops::use_profile(gpu, nullptr); }

  void use(const ops::Profile& profile) const {
    ops::use_profile(gpu, ops::parse_profile(ops::profile_as_json(profile, gpu), gpu));
  }
  at::Tensor heads(std::int64_t length, std::int64_t width = 32) const {
    return at::zeros({1, 1, length, width}, at::device(gpu).dtype(at::kHalf));
  }
  /// "flash", or why not.
  static std::string choice(const at::Tensor& x, const AttentionOptions& options = {},
                            const at::Tensor& queries = {}) {
    const BackendChoice found = choose_backend(queries.defined() ? queries : x, x, x, options);
    return found.backend == Backend::Flash ? "flash" : found.declined.at(0).reason;
  }

  at::Device gpu{at::kCUDA, 0};
  stand_in::CapabilityScope hopper{stand_in::kHopper};
};

TEST_F(StandInProfile, WithoutOneTheKernelRunsOnlyWhenNamed) {
  EXPECT_TRUE(choice(heads(64)).starts_with("has no profile"));
  EXPECT_EQ(choice(heads(64), AttentionOptions().backend(Backend::Flash)), "flash");
}

TEST_F(StandInProfile, EachKindOfCallFollowsItsOwnRow) {
  const at::Tensor real = at::ones({1, 64}, at::device(gpu).dtype(at::kBool));
  const at::Tensor one = at::ones({1}, gpu);
  const std::vector<std::pair<CallKind, AttentionOptions>> calls{
      {CallKind::Plain, AttentionOptions().causal(true)},
      {CallKind::Window, AttentionOptions().window(9)},
      {CallKind::Dropout, AttentionOptions().window(9).dropout(0.1)},
      {CallKind::Padded, AttentionOptions().key_mask(real).dropout(0.1)},
      {CallKind::Packed, AttentionOptions().key_mask(real).segments(real.to(at::kLong))},
      {CallKind::Packed, AttentionOptions().key_ranges(at::ones({64, 1, 2}, gpu).to(at::kLong))},
      {CallKind::Bias, AttentionOptions().alibi(one).key_mask(real)},
      {CallKind::Bias, AttentionOptions().mask(real)},
      {CallKind::Bias, AttentionOptions().bias(real.to(at::kFloat))},
      {CallKind::Softcap, AttentionOptions().softcap(3).alibi(one)},
      {CallKind::Softcap, AttentionOptions().sinks(one)}};
  for (const auto& won : calls) {
    use({.rows = {{{won.first, 32, 64}, kWin, kWin}}});
    for (const auto& [kind, options] : calls) {
      EXPECT_EQ(choice(heads(64), options) == "flash", kind == won.first);
    }
  }
}

TEST_F(StandInProfile, ACallFollowsTheRowOfItsSizeAndPass) {
  use({.rows = {{{CallKind::Plain, 64, 256}, kLoss, kWin},
                {{CallKind::Dropout, 64, 256}, kLoss, kWin},
                {{CallKind::Plain, 32, 2048}, kWin, kWin}}});
  EXPECT_TRUE(choice(heads(200, 40)).starts_with("is the slower"));
  EXPECT_EQ(choice(heads(200, 40).requires_grad_()), "flash");
  EXPECT_EQ(choice(heads(200, 40), AttentionOptions().dropout(0.1)), "flash");
  EXPECT_EQ(choice(heads(9000, 8)), "flash");
  EXPECT_TRUE(choice(heads(200, 8)).starts_with("is not timed"));
  EXPECT_TRUE(choice(heads(2048), {}, heads(1)).starts_with("is not timed"));
  EXPECT_TRUE(choice(heads(2048).to(at::kFloat)).starts_with("takes bfloat16"));
  EXPECT_TRUE(choice(heads(2048).to(at::Device(at::kCUDA, 1))).starts_with("has no profile"));
}

TEST_F(StandInProfile, ANearTieGoesToLibTorchOnlyOnPlainCalls) {
  const ops::Milliseconds near_tie{.flash = 0.138, .torch = 0.139};
  use({.rows = {{{CallKind::Plain, 32, 64}, near_tie, near_tie},
                {{CallKind::Dropout, 32, 64}, near_tie, near_tie}}});
  EXPECT_NE(choice(heads(64)), "flash");
  EXPECT_NE(choice(heads(64).requires_grad_()), "flash");
  EXPECT_EQ(choice(heads(64), AttentionOptions().dropout(0.1)), "flash");
}

TEST_F(StandInProfile, AKernelThatFailedItsCheckDoesNotRunEvenWhenNamed) {
  use({"it crashed", {{{CallKind::Plain, 32, 64}, kWin, kWin}}});
  EXPECT_TRUE(choice(heads(64)).ends_with("it crashed"));
  EXPECT_TRUE(refuses([&] { choice(heads(64), AttentionOptions().backend(Backend::Flash)); },
                      {"headwise tune", "it crashed"}));
}

TEST_F(StandInProfile, ALayersKernelRunsOnlyWhereItPassedAndWon) {
  using ops::GpuLayer;
  const auto is_fused = [&] {
    return ops::squared_relu(heads(4).requires_grad_()).grad_fn()->name().starts_with("Gpu");
  };
  EXPECT_FALSE(is_fused());
  use({.layers = {{GpuLayer::SquaredRelu, 2, 1}, {GpuLayer::SwiGlu, 1, 2}}});
  EXPECT_FALSE(is_fused());
  use({.layers = {{GpuLayer::SquaredRelu, 1, 2}}});
  EXPECT_TRUE(is_fused());
  use({.fault = "it crashed", .layers = {{GpuLayer::SquaredRelu, 1, 2}}});
  EXPECT_FALSE(is_fused());
}

TEST_F(StandInProfile, OneThatIsStaleOrDamagedIsNone) {
  const std::string json =
      ops::profile_as_json({.rows = {{{CallKind::Bias, 32, 64}, kWin, kWin}}, .layers = {{}}}, gpu);
  ASSERT_NE(ops::parse_profile(json, gpu), nullptr);
  for (std::size_t size = 0; size < json.size(); ++size) {
    EXPECT_EQ(ops::parse_profile(json.substr(0, size), gpu), nullptr);
  }
  for (const char* place : {"/key", "/rows", "/rows/0/kind", "/rows/0/width",
                            "/rows/0/both_ms/flash", "/layers/0/kind"}) {
    io::Json changed = io::Json::parse(json);
    changed[io::Json::json_pointer(place)] = "other";
    EXPECT_EQ(ops::parse_profile(changed.dump(), gpu), nullptr) << place;
  }
  const stand_in::CapabilityScope another_gpu(80);
  EXPECT_EQ(ops::parse_profile(json, gpu), nullptr);
}

TEST_F(StandInProfile, CallsCanBeTimedAsGraphs) {
  struct : c10::WarningHandler {
    void process(const c10::Warning& warning) override { ADD_FAILURE() << warning.msg(); }
  } no_warning;
  const c10::WarningUtils::WarningHandlerGuard handling(&no_warning);
  for (const CallKind kind : {CallKind::Dropout, CallKind::Bias}) {
    const ops::ProfileRow row = bench::time_row({kind, 8, 8}, gpu);
    EXPECT_GT(std::min({row.forward.flash, row.forward.torch, row.both.flash, row.both.torch}), 0);
  }
  for (const ops::GpuLayer layer : {ops::GpuLayer::Norm, ops::GpuLayer::Rotary}) {
    const ops::LayerRow row = bench::time_both_ways(layer, gpu, /*sequences=*/1);
    EXPECT_GT(std::min(row.fused_ms, row.torch_ms), 0);
  }
}

}  // namespace
}  // namespace headwise::test
