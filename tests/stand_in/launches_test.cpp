// What headwise asks of a GPU, where only the stand-in can tell.
#include "headwise/headwise.h"
#include "headwise/train/language_model.h"
#include "ops/autocast.h"
#include "stand_in/stand_in.h"
#include "support/testing.h"
#include "train/step.h"

namespace headwise::test {
namespace {

class StandInLaunches : public testing::Test {
 protected:
  static Recipe shipped(const std::string& name) {
    return read_recipe(HEADWISE_MODELS "/" + name + ".json");
  }

  stand_in::Counts step_of(const std::string& name, const RunOptions& run,
                           at::Device device = {at::kCUDA, 0}) const {
    return step_of(shipped(name), run, device);
  }

  /// One step, after a first one, on a text with as many characters as Tiny Shakespeare has.
  stand_in::Counts step_of(const Recipe& recipe, const RunOptions& run, at::Device device) const {
    std::string text(3000, ' ');
    std::ranges::generate(text, [i = 0]() mutable { return '0' + i++ % 65; });
    const Corpus corpus = read_corpus({folder_.write("text.txt", text)});
    const std::shared_ptr<Dataset> data = text_dataset(corpus, recipe, device);
    const Objective objective = language_objective(new_language_model(recipe, *data, device), data);
    train::Step step(objective, recipe.train, run);
    step.run(0);
    return stand_in::count([&] { step.run(1); });
  }

  /// The same with the bytes worked out from two small batches, since each sequence adds as many.
  stand_in::Counts large_step_of(Recipe recipe) const {
    const std::int64_t batch = std::exchange(recipe.train.batch, 1);
    const stand_in::Counts one = step_of(recipe, {.bfloat16 = true}, {at::kCUDA, 0});
    recipe.train.batch = 2;
    stand_in::Counts all = step_of(recipe, {.bfloat16 = true}, {at::kCUDA, 0});
    all.bytes = one.bytes + (batch - 1) * (all.bytes - one.bytes);
    return all;
  }

  static at::Tensor inputs(at::IntArrayRef sizes) {
    return at::randn(sizes).to(at::kCUDA, at::kBFloat16);
  }

 private:
  ScratchFolder folder_;
  stand_in::CapabilityScope hopper_{stand_in::kHopper};
};

testing::AssertionResult takes_at_most(std::int64_t operations, const stand_in::Counts& counts) {
  std::cout << counts.operations << " operations, " << counts.bytes << " bytes\n";  // for the docs
  const bool passes =
      counts.operations <= operations && counts.host_reads == 0 && counts.transfers == 0;
  return testing::AssertionResult(passes)
         << counts.operations << " operations, " << counts.host_reads << " host reads and "
         << counts.transfers << " transfers";
}

TEST_F(StandInLaunches, AStepNeverWaitsForTheHostOnEitherGpu) {
  EXPECT_TRUE(takes_at_most(200, step_of("char-small", {.bfloat16 = true})));
  EXPECT_TRUE(takes_at_most(250, step_of("char-small", {}, {at::kCUDA, 1})));
}

TEST_F(StandInLaunches, AStepWithRotaryPositionsAndMuonIsShort) {
  EXPECT_TRUE(takes_at_most(250, step_of("char-fast", {.bfloat16 = true})));
  EXPECT_TRUE(takes_at_most(250, step_of("char-fast", {.bfloat16 = true}, {at::kCUDA, 1})));
}

/// On Hopper, attention's backward pass takes a second launch, which was timed and is faster there.
TEST_F(StandInLaunches, WithOurKernelsAStepIsWithinItsBudget) {
  const stand_in::CapabilityScope ampere(stand_in::kAmpere);
  const KernelsWin winning({at::kCUDA, 0});
  EXPECT_TRUE(takes_at_most(200, large_step_of(shipped("char-fast"))));
  const auto expect_within = [&](std::int64_t megabytes, Positions positions, Mlp mlp) {
    Recipe recipe = shipped("char-gpu");
    recipe.model.positions = positions;
    recipe.model.mlp = mlp;
    const stand_in::Counts counts = large_step_of(recipe);
    EXPECT_TRUE(takes_at_most(200, counts));
    EXPECT_LE(counts.bytes, megabytes * 1'000'000);
  };
  expect_within(9000, Positions::Learned, Mlp::Gelu);
  expect_within(9000, Positions::Learned, Mlp::SquaredRelu);
  expect_within(9250, Positions::Rotary, Mlp::Gelu);
}

TEST_F(StandInLaunches, BytesCountEachOperandOnceInLibTorchsKernelsAndInOurs) {
  const at::Tensor x = inputs({1, 2, 64, 16});
  const auto bytes_of = [](const std::function<void()>& work) {
    return stand_in::count(work).bytes;
  };
  EXPECT_EQ(bytes_of([&] { x.add(x); }), 2 * x.nbytes());
  EXPECT_EQ(bytes_of([&] { x.add_(x[0][0].expand_as(x)); }), x.nbytes() * 3 / 2);
  const std::int64_t normalizers = x.numel() / 2;
  EXPECT_EQ(bytes_of([&] { attention(x, x, x, AttentionOptions().backend(Backend::Flash)); }),
            2 * x.nbytes() + normalizers);
}

TEST_F(StandInLaunches, BeforeAmpereMuonUsesNoBFloat16AndLossScalingNeverWaits) {
  const stand_in::CapabilityScope turing(stand_in::kTuring);
  EXPECT_TRUE(takes_at_most(350, step_of("char-fast", {})));
  EXPECT_TRUE(takes_at_most(350, step_of("char-fast", {.float16 = true})));
  EXPECT_TRUE(takes_at_most(250, step_of("char-small", {.float16 = true})));
}

TEST_F(StandInLaunches, OneLongCellLengthensOnlyTheBatchesThatHoldIt) {
  Table table({"rows"});
  for (int row = 0; row < 40; ++row) {
    table.add({row < 4 ? c10::str(std::string(299, 'a'), row) : c10::str(row), "b"});
  }
  Recipe recipe = read_recipe(HEADWISE_MODELS "/pairs.json");
  recipe.train.batch = 4;
  const at::Device device(at::kCUDA, 0);
  const std::shared_ptr<Dataset> data = table_dataset(table, recipe, device);
  const Objective objective = language_objective(new_language_model(recipe, *data, device), data);
  train::Step step(objective, recipe.train, {.bfloat16 = true});
  std::set<std::int64_t> lengths;
  for (std::int64_t done = 0; done < 12; ++done) {
    const auto run = [&] { EXPECT_EQ(stand_in::count([&] { step.run(done); }).host_reads, 0); };
    lengths.insert(calls_of("aten::embedding", run, /*argument=*/1).at(0).at(1));
  }
  EXPECT_EQ(lengths, std::set<std::int64_t>({32, 301}));
}

TEST_F(StandInLaunches, CommonCallsAreOneOperationWithNoCopy) {
  const at::Tensor keys = inputs({2, 100, 2, 64}).transpose(1, 2);
  for (const std::int64_t queries : {1, 7, 100}) {
    const at::Tensor q = inputs({2, queries, 4, 64}).transpose(1, 2);
    EXPECT_TRUE(takes_at_most(
        1, stand_in::count([&] { attention(q, keys, keys, AttentionOptions().causal(true)); })));
  }
}

TEST_F(StandInLaunches, ALongWindowOrPaddedOrPackedCallTakesFew) {
  const at::Tensor x = inputs({1, 1, 4096, 64});
  const at::Tensor segments = at::arange(4096, at::kCUDA).floor_divide(512).view({1, -1});
  const auto forward = [&](AttentionOptions options) {
    return stand_in::count(
        [&] { attention(x, x, x, options.causal(true).backend(Backend::Torch)); });
  };
  EXPECT_TRUE(takes_at_most(1, forward(AttentionOptions().window(256))));
  EXPECT_TRUE(takes_at_most(5, forward(AttentionOptions().segments(segments))));
  EXPECT_TRUE(takes_at_most(15, forward(AttentionOptions().key_mask(segments < 7))));
}

TEST_F(StandInLaunches, TheFlashBackendTakesOneLaunchForAnyOptionsOnEitherGpu) {
  for (const at::Device device : {at::Device(at::kCUDA, 0), at::Device(at::kCUDA, 1)}) {
    const auto floats = [&](at::IntArrayRef sizes) { return at::randn(sizes).to(device); };
    const at::Tensor x = floats({1, 2, 40, 16}).to(at::kBFloat16).requires_grad_();
    const auto options = AttentionOptions()
                             .backend(Backend::Flash)
                             .causal(true)
                             .window(9)
                             .softcap(5)
                             .mask(floats({40, 40}) > 0)
                             .key_mask(floats({1, 40}) > 0)
                             .segments(floats({1, 40}).to(at::kLong))
                             .bias(floats({40, 40}))
                             .alibi(floats({2}))
                             .sinks(floats({2}));
    EXPECT_TRUE(takes_at_most(1, stand_in::count([&] { attention(x, x, x, options); })));
  }
}

TEST_F(StandInLaunches, TheFlashBackendNeedsAmpere) {
  const stand_in::CapabilityScope turing(stand_in::kTuring);
  const at::Tensor x = at::randn({4, 8}).to(at::kCUDA, at::kHalf);
  EXPECT_TRUE(refuses([&] { attention(x, x, x, AttentionOptions().backend(Backend::Flash)); },
                      {"8.0 or later", "7.5"}));
}

TEST_F(StandInLaunches, DecodingUnderAutocastBuildsNoTableAndCastsNoCache) {
  const torch::NoGradGuard no_grad;
  const ops::AutocastScope autocast(at::kCUDA, at::kBFloat16);
  MultiHeadAttention module(MultiHeadAttentionOptions(32, 2).rotary(RotaryOptions()));
  module->to(at::kCUDA);
  KeyValueCache cache = module->make_cache({1, 64});
  const at::Tensor x = inputs({1, 41, 32});
  module(x.slice(1, 0, 40), cache);
  const auto next_token = [&] { module(x.slice(1, 40), cache); };
  EXPECT_TRUE(calls_of("aten::cos", next_token).empty());
  for (const std::vector<std::int64_t>& sizes : calls_of("aten::_to_copy", next_token)) {
    EXPECT_TRUE(sizes.size() < 4 || sizes[2] == 1) << c10::str(sizes);
  }
}

}  // namespace
}  // namespace headwise::test
