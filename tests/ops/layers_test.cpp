// What the kernel does for the layers around attention, against LibTorch in float64.
#include <torch/csrc/autograd/autograd.h>

#include "headwise/ops/layers/rotary.h"
#include "ops/layers/activation.h"
#include "ops/layers/dropout.h"
#include "ops/layers/linear.h"
#include "ops/layers/mlp.h"
#include "ops/layers/norm.h"
#include "ops/layers/tokens.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

/// Dense, transposed, strided and expanded, all 33 wide.
std::vector<at::Tensor> every_layout() {
  return {at::randn({3, 9, 33}), at::randn({33, 20}).t(), at::randn({9, 66}).slice(1, 0, {}, 2),
          at::randn({33}).expand({9, 33})};
}

void expect_equal_derivatives(const at::Tensor& out, const at::Tensor& exact,
                              const std::vector<at::Tensor>& inputs, double tolerance = 1e-5) {
  const auto derivatives = [&](const at::Tensor& y, const at::Tensor& grad_out, bool twice) {
    std::vector<at::Tensor> results = torch::autograd::grad(
        {y}, inputs, {grad_out.to(y.dtype())}, /*retain_graph=*/true, /*create_graph=*/twice);
    if (twice) {
      results = torch::autograd::grad({results[0].sin().mean()}, {inputs.back()}, {}, true);
    }
    return results;
  };
  EXPECT_TRUE(close(out, exact, tolerance));
  const at::Tensor dense = at::randn(out.sizes());
  for (const at::Tensor& grad_out :
       {dense, dense.mT().contiguous().mT(), dense[0].expand_as(out)}) {
    for (const bool twice : {false, true}) {
      const auto expected = derivatives(exact, grad_out, twice);
      const auto actual = derivatives(out, grad_out, twice);
      for (std::size_t i = 0; i < actual.size(); ++i) {
        EXPECT_TRUE(close(actual[i], expected[i], tolerance))
            << "input " << i << ", twice " << twice;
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

at::Tensor trained(const at::Tensor& x) { return x.requires_grad_(); }
at::Tensor wide(const at::Tensor& x) { return x.defined() ? x.to(at::kDouble) : x; }

TEST(Layers, MlpMatchesFloat64WithTheSameDropout) {
  torch::manual_seed(0);
  const ops::MlpWeights w{trained(at::randn({33, 70}).t() / 6), trained(at::randn({70})),
                          trained(at::randn({33, 70}) / 16), trained(at::randn({33}))};
  for (const at::Tensor& x : every_layout()) {
    x.requires_grad_();
    const at::Tensor sums = at::linear(wide(x), wide(w.in), wide(w.in_bias));
    for (const auto& [curve, hidden] : {std::pair{ops::Curve::Relu, sums.relu()},
                                        {ops::Curve::SquaredRelu, sums.relu().square()},
                                        {ops::Curve::Gelu, at::gelu(sums)}}) {
      for (const double rate : {0.0, 0.25}) {
        torch::manual_seed(1);
        const at::Tensor kept = ops::dropout(at::ones(sums.sizes()), rate);
        torch::manual_seed(1);
        const at::Tensor out = ops::mlp_in_kernel(x, w, curve, rate, /*residual=*/x);
        const at::Tensor exact = x + at::linear(hidden * kept, wide(w.out), wide(w.out_bias));
        expect_equal_derivatives(out, exact, {x, w.in_bias, w.out, w.out_bias, w.in}, 1e-4);

        torch::manual_seed(1);
        const torch::NoGradGuard no_gradients;
        EXPECT_TRUE(ops::mlp_in_kernel(x, w, curve, rate, x).equal(out));
      }
    }
  }
}

TEST(Layers, NormedSumMatchesFloat64) {
  torch::manual_seed(0);
  const at::Tensor weight = trained(at::randn({66}).slice(0, 0, {}, 2) / 2);
  const at::Tensor bias = trained(at::randn({33}));
  for (const at::Tensor& x : every_layout()) {
    x.requires_grad_();
    for (const at::Tensor& addend : {at::Tensor(), x.sin()}) {
      const at::Tensor sum = addend.defined() ? wide(x) + addend : wide(x);
      const auto [our_sum, centered] = ops::normed_sum({x, addend}, {weight, bias, true, 1e-3});
      const at::Tensor exact = at::layer_norm(sum, {33}, wide(weight), wide(bias), 1e-3);
      expect_equal_derivatives(centered, exact, {x, bias, weight});
      expect_equal_derivatives(our_sum + centered, sum + exact, {x, bias, weight});
      expect_equal_derivatives(our_sum.sin(), sum.sin(), {x});
      expect_equal_derivatives(ops::normed_sum({x, addend}, {weight, {}, false, 1e-3}).normed,
                               at::rms_norm(sum, {33}, wide(weight), 1e-3), {x, weight});
    }
  }
}

TEST(Layers, NormKeepsItsDigitsUnderALargeMean) {
  const at::Tensor ones = at::ones({50});
  const auto normed = [&](const at::Tensor& x) {
    return ops::normed_sum({x}, {ones, {}, true, 1e-12}).normed;
  };
  EXPECT_TRUE(normed(ones * 1234.567).equal(ones * 0));
  const at::Tensor signs = at::arange(50) % 2 * 2 - 1.0;
  EXPECT_TRUE(close(normed(1e6 + signs), signs));
}

TEST(Layers, EmbeddingAndCrossEntropyMatchFloat64) {
  torch::manual_seed(0);
  const at::Tensor table = trained(at::randn({33, 7}).t());
  const at::Tensor positions = trained(at::randn({5, 33}));
  const at::Tensor tokens = at::randint(7, {5, 3}, at::kLong).t();
  const at::Tensor logits = ops::embedding(table, tokens, positions);
  const at::Tensor exact = at::embedding(wide(table), tokens) + positions;
  expect_equal_derivatives(logits.sin(), exact.sin(), {table, positions});

  const at::Tensor targets = at::randint(33, {5, 3}, at::kLong).t().masked_fill(tokens == 2, -100);
  const at::Tensor loss = ops::summed_cross_entropy(logits, targets, -100);
  const at::Tensor exact_loss =
      at::cross_entropy_loss(exact.flatten(0, 1), targets.flatten(), {}, at::Reduction::Sum);
  expect_equal_derivatives(loss.expand({1, 2}) / 15, exact_loss.expand({1, 2}) / 15,
                           {table, positions});

  EXPECT_TRUE(refuses([&] { ops::embedding(table, tokens + 7); }, {"out of range"}));
  for (const std::int64_t wrong : {-1, 33}) {
    EXPECT_TRUE(refuses([&] { ops::summed_cross_entropy(logits, tokens * 0 + wrong, -100); },
                        {"out of bounds"}));
  }
}

TEST(Layers, RotaryMatchesFloat64) {
  torch::manual_seed(0);
  for (const RotaryPairing pairing : {RotaryPairing::Adjacent, RotaryPairing::SplitHalves}) {
    const RotaryOptions options = RotaryOptions().pairing(pairing);
    for (const at::Tensor& x :
         {at::randn({2, 5, 3, 18}).transpose(1, 2), at::randn({2, 18, 5}).mT(),
          at::randn({2, 5, 19}).narrow(2, 1, 18), at::randn({18}).expand({2, 3, 5, 18})}) {
      x.requires_grad_();
      for (const at::Tensor& positions : {at::arange(5), at::randint(99, {5, 2}).t()}) {
        expect_equal_derivatives(rotary(x, positions, options).sin(),
                                 rotary(wide(x), positions, options).sin(), {x});
      }
    }
  }
}

}  // namespace
}  // namespace headwise::test
