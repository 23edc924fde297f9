// The GPU's kernels for the layers around attention, against their formulas.
#include "ops/layers/gpu_layers.h"

#include <torch/csrc/autograd/autograd.h>

#include "bench/layer_tuning.h"
#include "gpu/runtime.h"
#include "headwise/model/transformer.h"
#include "ops/autocast.h"
#include "ops/layers/activation.h"
#include "support/sample.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

class GpuLayers : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    if (!IsSkipped() && ops::why_gpu_layers_cannot_run_on(kGpu)) {
      GTEST_SKIP() << "the CUDA kernels are not built, or the GPU is too old for them";
    }
  }

  static at::ScalarType type_for(unsigned seed) {
    return seed % 2 == 0 && gpu::has_bfloat16(kGpu) ? at::kBFloat16 : at::kHalf;
  }

  /// How far `found` is from `exact`, as a share of the latter's length.
  static double error_of(const std::vector<at::Tensor>& found,
                         const std::vector<at::Tensor>& exact) {
    const auto joined = [](std::vector<at::Tensor> all) {
      std::ranges::transform(all, all.begin(), [](auto& x) { return x.flatten().to(at::kFloat); });
      return at::cat(all);
    };
    return ((joined(found) - joined(exact)).norm() / joined(exact).norm()).item<double>();
  }

  static inline const at::Device kGpu{at::kCUDA, 0};
};

TEST_P(GpuLayers, MatchFloat64AtAnyWidth) {
  unsigned turn = 0;
  for (const std::int64_t width : {8, 24, 128, 136, 264, 512, 520, 1024}) {
    ++turn;
    for (const bench::LayerCase& layer : bench::layer_cases(type_for(turn), turn % 2 + 1, width)) {
      EXPECT_NO_THROW(bench::check_layer(layer, kGpu)) << layer.name << " at width " << width;
    }
  }
}

TEST_P(GpuLayers, TheCheckCanFail) {
  bench::LayerCase layer = bench::layer_cases(at::kHalf, 1, 8).front();
  layer.function = [right = layer.function](ops::Tensors t) {
    t[2] = t[2].is_cuda() ? t[2] * 1.01 : t[2];
    return right(t);
  };
  EXPECT_TRUE(refuses([&] { bench::check_layer(layer, kGpu); }, {"result 2 of 6 is wrong"}));
}

TEST_P(GpuLayers, NormTakesAnyLayoutAndEitherGradientAndRepeatsBitForBit) {
  const KernelsWin winning(kGpu);
  const ops::AutocastScope autocast(at::kCUDA, at::kHalf);
  const at::Tensor x = random({49, 70}).t().slice(1, 1).requires_grad_();
  const at::Tensor term = random({48}).to(at::kHalf).requires_grad_();
  const at::Tensor weight = random({49}).slice(0, 1).requires_grad_();
  const ops::Residual stream{x, term.expand_as(x), 0.3,
                             at::full({}, 5, x.options().dtype(at::kLong))};
  const ops::NormWeights norm{weight, {}, true, 1e-5};
  const at::Tensor grad = random({48, 70}).t();
  for (const auto part : {&ops::NormedSum::sum, &ops::NormedSum::normed}) {
    const auto ours = [&] {
      const at::Tensor result = ops::normed_sum(stream, norm).*part;
      EXPECT_EQ(result.grad_fn()->name(), "GpuNormBackward");
      return with_gradients(result, grad, {x, term});
    };
    EXPECT_LT(
        error_of(ours(), with_gradients(ops::norm_formula(stream, norm).*part, grad, {x, term})),
        1e-3);
    EXPECT_EQ(error_of(ours(), ours()), 0);
  }
}

TEST_P(GpuLayers, NormDropsItsShareAndDrawsAnew) {
  const KernelsWin winning(kGpu);
  const ops::AutocastScope autocast(at::kCUDA, at::kHalf);
  const at::Tensor ones = at::ones({100, 200}, kGpu);
  const auto dropped = [&] {
    return ops::normed_sum({ones * 0, ones.to(at::kHalf), 0.2}, {ones[0], {}, true, 1e-5}).sum;
  };
  const at::Tensor first = dropped();
  EXPECT_TRUE((first.eq(0) | first.eq(1.25)).all().item<bool>());
  EXPECT_NEAR(first.eq(0).sum().item<double>(), 4000, 250);
  EXPECT_NEAR((first.eq(0) & dropped().eq(0)).sum().item<double>(), 800, 120);
}

/// float16 training relies on that to notice an overflow.
TEST_P(GpuLayers, ActivationsPassOnWhatIsNotFinite) {
  const KernelsWin winning(kGpu);
  const at::Tensor x =
      floats({kNaN, kInfinity, -kInfinity, 300, -60000, -0.0, 1e-7, 2}).to(at::kHalf);
  const at::Tensor squared = ops::squared_relu(x).cpu();
  EXPECT_TRUE(at::allclose(squared, x.cpu().relu().square(), 0, 0, /*equal_nan=*/true));
  const at::Tensor gated = ops::swiglu(at::cat({x, at::ones_like(x)})).cpu();
  EXPECT_TRUE(at::allclose(gated, at::silu(x.cpu()), 1e-3, 1e-7, /*equal_nan=*/true));
}

/// Against float32, a model with the kernels is about as near as one without them.
TEST_P(GpuLayers, AModelHasItsUnfusedLogitsAndDerivatives) {
  for (const unsigned seed : sampled_seeds(32)) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    torch::manual_seed(seed);
    const auto flip = [] { return at::rand({}).item<double>() < 0.5; };
    TransformerOptions model_options{.context = 12, .layers = 2, .heads = 2, .width = 32};
    model_options.vocab_size = 9;
    model_options.kv_heads = seed % 5 == 0 || flip() ? 2 : 1;
    model_options.positions = flip() ? Positions::Rotary : Positions::Learned;
    model_options.mlp = flip() ? Mlp::SquaredRelu : Mlp::SwiGlu;
    model_options.norm = flip() ? Norm::Layer : Norm::Rms;
    model_options.attention = seed % 5 == 0 ? AttentionForm::PerHead : AttentionForm::Fused;
    model_options.qk_norm = flip();
    model_options.bias = flip();
    model_options.init_std = model_options.embedding_std = 0.2;
    Transformer model(model_options);
    model->to(kGpu);
    const at::Tensor tokens = at::randint(9, {3, 12}, at::kLong).to(kGpu);
    const at::Tensor real = flip() ? (at::rand({3, 12}) < 0.8).to(kGpu) : at::Tensor();
    const auto results = [&](std::optional<at::ScalarType> type, bool twice) {
      const at::Tensor logits = [&] {
        const ops::AutocastScope autocast(at::kCUDA, type);
        return model->forward(tokens, real).to(at::kFloat);
      }();
      auto all =
          torch::autograd::grad({logits.sin().mean()}, model->parameters(), {}, twice, twice);
      all = twice ? torch::autograd::grad({all[0].sin().sum()}, model->parameters()) : all;
      all.push_back(logits / 50);
      return all;
    };
    for (const bool twice : {false, true}) {
      const auto exact = results(std::nullopt, twice);
      const auto unfused = results(type_for(seed), twice);
      const KernelsWin winning(kGpu);
      const auto fused = results(type_for(seed), twice);
      EXPECT_LT(error_of(fused, exact), 2 * error_of(unfused, exact)) << "twice " << twice;
      EXPECT_LT(error_of(unfused, exact), 0.1);
      EXPECT_GT(error_of(fused, unfused), 0);
    }
  }
}

HEADWISE_ON_A_GPU(GpuLayers);

}  // namespace
}  // namespace headwise::test
