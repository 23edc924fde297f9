// The torch backend where LibTorch's fused kernels have limits or faults.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "gpu/runtime.h"
#include "ops/random_case.h"
#include "support/sample.h"

namespace headwise::test {
namespace {

constexpr const char* kFlash = "aten::_flash_attention_forward";
constexpr const char* kEfficient = "aten::_scaled_dot_product_efficient_attention";

class FusedKernels : public OnDevice {
 protected:
  static AttentionOptions causal() { return options().causal(true); }
  static bool has_flash() { return gpu::has_bfloat16({at::kCUDA, 0}); }
  static const char* best_kernel() { return has_flash() ? kFlash : kEfficient; }
  /// The 16-bit types that this GPU has kernels for.
  static std::vector<at::ScalarType> narrow_types() {
    return has_flash() ? std::vector{at::kHalf, at::kBFloat16} : std::vector{at::kHalf};
  }

  /// Two sequences, with pairs of heads that share their keys.
  static RandomCase problem(at::ScalarType type, std::int64_t queries, std::int64_t keys,
                            std::int64_t width, const AttentionOptions& with,
                            std::int64_t heads = 4) {
    RandomCase c({2, heads, heads / 2, queries, keys, width, width}, device(), type);
    c.options = with;
    return c;
  }

  static void expect_right_in_one_call(const char* kernel, const RandomCase& c) {
    EXPECT_EQ(calls_of(kernel, [&] { c.check(attention); }).size(), 1)
        << c10::str(kernel, " for ", c.q.scalar_type(), " q ", c.q.sizes(), ", k ", c.k.sizes());
  }

  /// [2,S]: the first sequence starts late, and the second ends early.
  static at::Tensor padded_on_either_side(std::int64_t keys) {
    const at::Tensor places = at::arange(keys, device());
    return at::stack({places >= keys * 2 / 3, places < keys / 2});
  }
  /// [2,S]: runs of 90 and of 400 tokens, whose numbers recur.
  static at::Tensor packed(std::int64_t keys) {
    const at::Tensor places = at::arange(keys, device());
    return at::stack({places.floor_divide(90), places.floor_divide(400)}) % 3;
  }
};
HEADWISE_ON_A_GPU(FusedKernels);

TEST_P(FusedKernels, TakeHeadsOfEveryWidth) {
  for (const std::int64_t width : {5, 32, 64, 72, 96, 128, 160, 192, 200, 256, 320}) {
    for (const AttentionOptions& with : {options(), causal()}) {
      for (const at::ScalarType type : narrow_types()) {
        expect_right_in_one_call(width <= 192 ? best_kernel() : kEfficient,
                                 problem(type, 150, 150, width, with));
      }
      expect_right_in_one_call(kEfficient, problem(at::kFloat, 150, 150, width, with));
    }
  }
}

TEST_P(FusedKernels, TakeAWindowOrACacheInOneCall) {
  for (const at::ScalarType type : narrow_types()) {
    for (const std::int64_t queries : {1, 2, 70, 300}) {
      for (const AttentionOptions& with :
           {causal(), causal().window(1), causal().window(17), causal().window(299),
            options().window(17), options().window(200),
            options().window(40).query_offset(300 - queries - 9)}) {
        expect_right_in_one_call(best_kernel(), problem(type, queries, 300, 64, with));
      }
    }
  }
}

TEST_P(FusedKernels, AreGivenAMaskWhereTheirOwnBandWouldBeWrong) {
  for (const AttentionOptions& with : {causal(), options().window(20), causal().query_offset(0)}) {
    problem(at::kHalf, 200, 70, 32, with).check(attention);
    problem(at::kHalf, 70, 200, 32, AttentionOptions(with).query_offset(150)).check(attention);
  }
}

TEST_P(FusedKernels, TakeLongPaddedOrPackedSequencesInOneCall) {
  constexpr std::int64_t kLength = 1100;
  for (const at::ScalarType type : {narrow_types().back(), at::kFloat}) {
    for (AttentionOptions with : {options(), causal()}) {
      expect_right_in_one_call(
          kEfficient,
          problem(type, kLength, kLength, 16, with.key_mask(padded_on_either_side(kLength)), 2));
      expect_right_in_one_call(kEfficient, problem(type, kLength, kLength, 16,
                                                   with.key_mask({}).segments(packed(kLength)), 2));
    }
  }
}

TEST_P(FusedKernels, AreRightPastABlockOfQueries) {
  constexpr std::int64_t kLength = 1100;
  const at::Tensor scores = random({kLength, kLength});
  unsigned turn = 0;
  for (const at::ScalarType type : {narrow_types().back(), at::kFloat}) {
    for (const AttentionOptions& with :
         {causal().window(100), causal().alibi(floats({0.01, 1})), options().mask(scores > 1),
          causal().bias(scores.clone().requires_grad_()), causal().softcap(2).dropout(0.1),
          causal().segments(packed(kLength)).key_mask(padded_on_either_side(kLength))}) {
      if (is_sampled(++turn)) {
        problem(type, kLength, kLength, 16, with, 2).check(attention);
      }
    }
  }
}

TEST_P(FusedKernels, TakeAScaleThatIsNotPositive) {
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16, at::kFloat}) {
    for (const double scale : {-0.2, 0.0, 1e-60, -1e-60}) {
      problem(type, 70, 70, 16, causal().scale(scale)).check(attention);
      problem(type, 70, 70, 16, options().window(9).scale(scale)).check(attention);
    }
  }
}

TEST_P(FusedKernels, TakeAGradientOfAnyLayoutAfterAnother) {
  for (const at::ScalarType type : {narrow_types().back(), at::kFloat}) {
    RandomCase c = problem(type, 64, 64, 64, causal());
    const at::Tensor values = random({2 * 4 * 64 * 64 + 1}).to(type);
    for (const at::Tensor& gradient :
         {values.slice(0, 0, -1).view({2, 4, 64, 64}),
          values.slice(0, 0, -1).view({2, 64, 4, 64}).transpose(1, 2),
          values.slice(0, 1).view({2, 64, 4, 64}).transpose(1, 2), values[1].expand_as(c.q)}) {
      c.grad_out = gradient;
      c.check(attention);
    }
  }
}

TEST_P(FusedKernels, TakeLargePlainCallsWhateverOtherCallersDidBefore) {
  constexpr const char* kCudnn = "aten::_scaled_dot_product_cudnn_attention";
  for (const auto& [length, width, is_causal] : {std::tuple(1100, 128, true), {1500, 64, false}}) {
    RandomCase c = problem(narrow_types().back(), length, length, width,
                           options().causal(is_causal).scale(-0.1));
    for (at::Tensor* x : {&c.q, &c.k, &c.v}) {
      *x = x->detach().clone(at::MemoryFormat::Contiguous).requires_grad_();
    }
    const at::Tensor by_token = c.grad_out.transpose(1, 2).contiguous().transpose(1, 2);
    const auto by_libtorch = calls_of(kCudnn, [&, causal = is_causal] {
      with_gradients(at::scaled_dot_product_attention(c.q, c.k, c.v, {}, 0, causal, {}, true),
                     by_token, {c.q});
    });
    const at::Tensor at_odd_offset = random({c.q.numel() + 1}).type_as(c.q).slice(0, 1);
    for (const at::Tensor& gradient : {by_token, at_odd_offset.view_as(c.q)}) {
      c.grad_out = gradient;
      expect_right_in_one_call(by_libtorch.empty() ? best_kernel() : kCudnn, c);
    }
  }
}

TEST_P(FusedKernels, GiveFiniteGradientsWhereEveryScoreIsFarBelowZero) {
  for (const std::int64_t length : {576, 640}) {
    const at::Tensor k = at::ones({8, 8, length, 64}, device()).to(narrow_types().back());
    const at::Tensor q = (k * -15).requires_grad_();  // so every score is -120
    const at::Tensor out = attention(q, k, k, options());
    EXPECT_TRUE(close(with_gradients(out, k, {q})[1], at::zeros_like(k), 0.01)) << length;
  }
}

TEST_P(FusedKernels, HaveSecondDerivativesInSixteenBits) {
  const auto second = [](const at::Tensor& values, const AttentionOptions& with) {
    const at::Tensor x = values.detach().requires_grad_();
    const at::Tensor first = torch::autograd::grad({attention(x, x, x, with).square().sum()}, {x},
                                                   {}, true, /*create_graph=*/true)[0];
    return at::stack({first, torch::autograd::grad({first.square().sum()}, {x})[0]});
  };
  for (const at::ScalarType type : narrow_types()) {
    const at::Tensor x = random({2, 2, 16, 16}).to(type);
    for (const AttentionOptions& with :
         {options(), causal().window(5), causal().key_mask(padded_on_either_side(16))}) {
      const at::Tensor expected = second(x.to(at::kDouble), with);
      const at::Tensor actual = second(x, with);
      for (const int order : {0, 1}) {  // within eight roundings of the largest value
        const auto largest = expected[order].abs().max().item<double>();
        EXPECT_TRUE(close(actual[order], expected[order], largest / 32)) << order;
      }
    }
    EXPECT_TRUE(refuses([&] { second(x, options().dropout(0.25)); }, {"differentiated twice"}));
  }
}

TEST_P(FusedKernels, AreFoundWhateverTheSwitchesOfLibTorchSay) {
  const auto switch_all = [](bool on) {
    at::globalContext().setSDPUseFlash(on);
    at::globalContext().setSDPUseMemEfficient(on);
    at::globalContext().setSDPUseCuDNN(on);
  };
  const RandomCase c = problem(narrow_types().back(), 64, 64, 64, causal());
  {
    switch_all(false);
    const auto restore = c10::make_scope_exit([&] { switch_all(true); });
    expect_right_in_one_call(best_kernel(), c);
  }
  expect_right_in_one_call(best_kernel(), c);
}

TEST_P(FusedKernels, TakeMoreSequencesOrHeadsThanAGridHasRoomFor) {
  constexpr std::int64_t kMany = 65536;
  for (const at::ScalarType type : {at::kHalf, at::kFloat}) {
    RandomCase({1, kMany, 1, 2, 2, 8, 8}, device(), type).check(attention);
    RandomCase c({kMany, 1, 1, 2, 2, 8, 8}, device(), type);
    c.check(attention);
    c.options = options().key_mask(random({kMany, 2}) > -1);
    c.check(attention);
    const at::Tensor out = attention(c.q, c.k, at::ones_like(c.v), options().dropout(0.5));
    EXPECT_TRUE(holds(out.mean(at::kDouble), {1}, 0.01));
  }
}

TEST_P(FusedKernels, DropWeightsAtTheRateAskedFor) {
  for (const at::ScalarType type : {narrow_types().back(), at::kFloat}) {
    const at::Tensor zeros = at::zeros({64, 8, 64, 64}, at::device(device()).dtype(type));
    const at::Tensor identity = at::eye(64, zeros.options()).expand_as(zeros);
    for (const double rate : {0.001, 0.01, 0.1, 0.25, 0.9, 0.999}) {
      SCOPED_TRACE(c10::str(type, " at ", rate));
      const at::Tensor weights = attention(zeros, zeros, identity, options().dropout(rate));
      // Four standard deviations, beside the 2% that docs/gpu.md allows, or one rounding.
      const double chance = 4 * std::sqrt(rate * (1 - rate) / static_cast<double>(zeros.numel()));
      EXPECT_TRUE(holds((weights == 0).mean(at::kDouble), {rate},
                        chance + 0.02 * std::min(rate, 1 - rate)));
      EXPECT_TRUE(holds(weights.mean(at::kDouble) * 64, {1}, chance / (1 - rate) + 0x1p-8));
    }
  }
}

TEST_P(FusedKernels, DropTheSameWeightsInBothPasses) {
  for (const at::ScalarType type : {at::kHalf, at::kFloat}) {
    for (const AttentionOptions& with : {options(), causal(), causal().window(20),
                                         causal().key_mask(padded_on_either_side(128))}) {
      RandomCase c = problem(type, 128, 128, 128, AttentionOptions(with).dropout(0.25));
      c.v = at::eye(128, c.q.options()).repeat({2, 2, 1, 1}).requires_grad_();
      const auto actual = with_gradients(c.run(attention), c.grad_out, c.trainables());

      const at::Tensor kept = actual[0] != 0;  // the output is the weights
      const at::Tensor weights = attention_weights(c.q.to(at::kDouble), c.k.to(at::kDouble), with);
      const at::Tensor out =
          (weights * kept / 0.75).matmul(c.v.to(at::kDouble).repeat_interleave(2, 1));
      const auto expected = with_gradients(out, c.grad_out, c.trainables());
      EXPECT_TRUE(holds(kept.sum() / (weights > 0).sum(), {0.75}, 0.02));
      for (std::size_t i = 0; i < expected.size(); ++i) {
        EXPECT_TRUE(close(actual[i], expected[i], expected[i].abs().max().item<double>() / 256))
            << i;
      }
    }
  }
}

TEST(TorchBackend, AnInfiniteScoreGivesNaNOnTheCpu) {
  for (const at::ScalarType type : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const bool causal : {false, true}) {
      const at::Tensor keys = at::ones({64, 8}, type);
      const at::Tensor q = keys.clone();
      q[40][3] = kInfinity;
      const at::Tensor out =
          attention(q, keys, keys, AttentionOptions().causal(causal).backend(Backend::Torch));
      EXPECT_TRUE(out[40].isnan().all().item<bool>()) << type;
      EXPECT_EQ(out.isnan().sum().item<std::int64_t>(), 8) << type;
    }
  }
}

TEST(TorchBackend, BlocksOnTheCpuCoverOnlyTheKeysThatTheyCanSee) {
  const at::Tensor x = at::randn({1, 1, 1280, 8});
  const at::Tensor segments = at::arange(1280).floor_divide(160).view({1, -1});
  for (AttentionOptions options :
       {AttentionOptions().causal(true).window(225), AttentionOptions().segments(segments)}) {
    const auto keys = calls_of(
        "aten::_scaled_dot_product_flash_attention_for_cpu",
        [&] { attention(x, x, x, options.backend(Backend::Torch)); }, /*argument=*/1);
    ASSERT_EQ(keys.size(), 5);
    EXPECT_EQ(std::max_element(keys.begin(), keys.end())->at(2), 480);
  }
}

}  // namespace
}  // namespace headwise::test
