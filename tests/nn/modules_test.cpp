#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/serialize.h>

#include <sstream>
#include <thread>

#include "headwise/headwise.h"
#include "ops/autocast.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

using Options = MultiHeadAttentionOptions;

class Modules : public OnDevice {
 protected:
  template <class Module = MultiHeadAttention, class ModuleOptions>
  static Module make(const ModuleOptions& module_options) {
    Module module(module_options);
    module->to(device());
    return module;
  }

  /// Runs `check` on a function that makes each of the three modules with parameters.
  template <class Check>
  static void for_each_module(const Check& check) {
    const Options all = Options(8, 2).dropout(0.5).rotary(RotaryOptions());
    check([&] { return make<AttentionHead>(AttentionHeadOptions(8, 4).dropout(0.5)); });
    check([&] { return make<PerHeadMultiHeadAttention>(all); });
    check([&] { return make<MultiHeadAttention>(all); });
  }
};
HEADWISE_ON_EVERY_BACKEND(Modules);

TEST_P(Modules, BothFormsAgreeUnderEveryOption) {
  const std::vector<Options> shapes{
      Options(12, 3), Options(10, 3).d_k(4).d_v(7).bias(false), Options(12, 3).kdim(5).vdim(9),
      Options(12, 3).num_kv_heads(1).qk_norm(true).rotary(RotaryOptions())};
  const std::vector<AttentionOptions> calls{
      options(),
      options().causal(true).window(3).softcap(2).scale(0.7).query_offset(1),
      options().mask(random({2, 6, 6}) > 0).bias(random({1, 3, 6, 6})).sinks(random({3})),
      options().key_mask(random({2, 6}) > -1).alibi(random({3})),
      options()
          .key_ranges((random({1, 3, 6, 2, 2}) * 4).to(at::kLong))
          .relative_bias(random({3, 5})),
      options().key_ranges((random({2, 6, 2, 2}) * 4).to(at::kLong)).key_mask(random({2, 6}) > -1),
      options()
          .segments((random({2, 6}) > 0).cumsum(1))
          .query_segments((random({2, 6}) > 0).cumsum(1))};
  for (const Options& shape : shapes) {
    MultiHeadAttention fused = make(shape);
    fused->set_head_gate(floats({1, 0, 0.5}));
    PerHeadMultiHeadAttention per_head = to_per_head(fused);
    std::vector<at::Tensor> x;
    for (const auto width :
         {{fused->options.d_model()}, fused->options.kdim(), fused->options.vdim()}) {
      x.push_back(random({2, 6, width.value_or(0)}).requires_grad_());
    }
    for (const AttentionOptions& call : calls) {
      const auto a = with_gradients(fused(x[0], x[1], x[2], call), x[0].detach(), x);
      const auto b = with_gradients(per_head(x[0], x[1], x[2], call), x[0].detach(), x);
      for (std::size_t i = 0; i < a.size(); ++i) {
        EXPECT_TRUE(close(a[i], b[i])) << i;
      }
      EXPECT_TRUE(close(fused->weights(x[0], x[1], call), per_head->weights(x[0], x[1], call)));
    }
    if (fused->options.kdim() == shape.d_model()) {
      const auto packed = AttentionOptions(calls[3]).segments((random({2, 6}) > 0).cumsum(1));
      EXPECT_TRUE(close(fused(x[0], packed), per_head(x[0], packed)));
    }
  }
}

TEST_P(Modules, EqualButSeparateInputsEachGetTheirOwnGradient) {
  MultiHeadAttention module = make(Options(8, 4).num_kv_heads(2).d_v(3));
  const at::Tensor x = random({2, 5, 8}).requires_grad_();
  const std::vector<at::Tensor> apart{x.clone(), x.clone(), x.clone()};
  const auto each =
      with_gradients(module(apart[0], apart[1], apart[2], options()), x.detach(), apart);
  const auto whole = with_gradients(module(x, options()), x.detach(), {x});
  EXPECT_TRUE(close(whole[0], each[0]));
  EXPECT_TRUE(close(whole[1], each[1] + each[2] + each[3]));
  for (const int i : {1, 2, 3}) {
    EXPECT_GT(each[i].abs().max().item<double>(), 1e-3);
  }
}

TEST_P(Modules, SecondDerivativesMatchFloat64) {
  const auto penalty_gradient = [](MultiHeadAttention module, const at::Tensor& x,
                                   const AttentionOptions& call) {
    const at::Tensor slope =
        torch::autograd::grad({module(x, call).square().sum()}, {x}, {}, true, true)[0];
    return torch::autograd::grad({slope.square().sum()}, {module->linear_qkv->weight})[0];
  };
  const MultiHeadAttention module = make(Options(32, 2));
  const at::Tensor x = random({4, 20, 32}).requires_grad_();
  const at::Tensor actual = penalty_gradient(module, x, options());
  module.ptr()->to(at::kDouble);
  EXPECT_TRUE(close(actual, penalty_gradient(module, x.to(at::kDouble), {})));
}

TEST_P(Modules, NaNInPaddingReachesNoWeight) {
  for_each_module([](const auto& build) {
    auto module = build();
    const at::Tensor x = random({1, 4, 8});
    x.select(1, 0).fill_(kNaN);
    const AttentionOptions padded = options().key_mask(flags({0, 1, 1, 1}).view({1, 4}));
    (module(x, padded).sum() + module(random({1, 2, 8}), x, x.clone(), padded).sum()).backward();
    for (const at::Tensor& parameter : module->parameters()) {
      EXPECT_TRUE(parameter.grad().isfinite().all().item<bool>());
    }
  });
}

TEST_P(Modules, RotaryPositionsSkipPaddingAndRestartInEachSegment) {
  MultiHeadAttention module = make(Options(8, 2).rotary(RotaryOptions()));
  const at::Tensor x = random({7, 8});
  const at::Tensor real = flags({0, 0, 1, 0, 1, 1, 0});
  const at::Tensor segments = floats({5, 5, 2, 2, 5, 2, 2}).to(at::kLong);
  EXPECT_TRUE(
      close(module(x, options().key_mask(real)).index({real}), module(x.index({real}), options())));
  for (const std::int64_t id : {2, 5}) {
    EXPECT_TRUE(close(module(x, options().segments(segments)).index({segments == id}),
                      module(x.index({segments == id}), options())));
  }
  EXPECT_TRUE(close(module(x.slice(0, 5), x, x, options()), module(x, options()).slice(0, 5)));
}

TEST_P(Modules, NormAndRotationComeBetweenProjectionAndScores) {
  auto head = make<AttentionHead>(AttentionHeadOptions(8, 4).qk_norm(true).rotary(RotaryOptions()));
  const at::Tensor x = random({5, 8});
  const auto prepared = [](const at::Tensor& y) {
    return rotary(y / (y.square().mean(-1, true) + 1e-6).sqrt(), at::arange(5, device()));
  };
  const at::Tensor scores = prepared(head->linear_q(x)).mm(prepared(head->linear_k(x)).t()) / 2;
  EXPECT_TRUE(close(head(x, options()), scores.softmax(-1).mm(head->linear_v(x))));
}

TEST_P(Modules, AGateOfZeroIsAHeadWithNoShareOfWO) {
  MultiHeadAttention module = make(Options(8, 2));
  const at::Tensor x = random({2, 5, 8});
  module->set_head_gate(at::tensor({1.0, 0.0}));
  const at::Tensor gated = module(x, options());
  module->set_head_gate({});
  EXPECT_FALSE(close(module(x, options()), gated));
  module->set_weight(Projection::Output, 1, at::zeros({8, 4}));
  EXPECT_TRUE(close(module(x, options()), gated));
}

TEST_P(Modules, DropOutOnlyInTrainingMode) {
  for_each_module([](const auto& build) {
    auto module = build();
    const at::Tensor x = random({2, 5, 8});
    EXPECT_FALSE(module(x, options()).equal(module(x, options())));
    module->eval();
    EXPECT_TRUE(module(x, options().dropout(0.9)).equal(module(x, options())));
  });
}

TEST_P(Modules, CloneSaveAndCastLikeAnyModule) {
  for_each_module([](const auto& build) {
    auto module = build();
    module->eval();
    const at::Tensor x = random({2, 5, 8});
    const at::Tensor expected = module(x, options());

    std::stringstream stream;
    torch::save(module, stream);
    auto loaded = build();
    torch::load(loaded, stream);
    loaded->eval();
    EXPECT_TRUE(loaded(x, options()).equal(expected));

    const auto copy = std::dynamic_pointer_cast<typename decltype(module)::Impl>(module->clone());
    module->reset_parameters();
    EXPECT_FALSE(module(x, options()).equal(expected));
    EXPECT_TRUE(copy->forward(x, options()).equal(expected));

    copy->to(at::kDouble);
    EXPECT_TRUE(close(copy->forward(x.to(at::kDouble)), expected));
    const ops::AutocastScope autocast(device().type(), at::kBFloat16);
    EXPECT_EQ(loaded(x, options()).scalar_type(), at::kBFloat16);
    EXPECT_TRUE(close(loaded(x, options()), expected, 0.03));
  });
}

TEST_P(Modules, GoIntoASequential) {
  for_each_module([](const auto& build) {
    auto module = build();
    torch::nn::Sequential chain(module, DotProductAttention(), ScaledDotProductAttention());
    chain->eval();
    const at::Tensor x = random({2, 5, 8});
    EXPECT_TRUE(
        close(chain->forward(x), ScaledDotProductAttention()(DotProductAttention()(module(x)))));
  });
}

TEST_P(Modules, TakeEmptyBatchesAndSequences) {
  for_each_module([](const auto& build) {
    auto module = build();
    for (const at::Tensor& x : {random({0, 5, 8}), random({2, 0, 8})}) {
      const at::Tensor out = module(x, options());
      EXPECT_EQ(out.sizes().slice(0, 2), x.sizes().slice(0, 2));
      out.sum().backward();
    }
  });
}

TEST_P(Modules, GiveEqualResultsFromSeveralThreadsAtOnce) {
  for_each_module([](const auto& build) {
    auto module = build();
    module->eval();
    const at::Tensor x = random({4, 2, 150, 8});
    const auto run = [&](std::int64_t i) {
      const torch::NoGradGuard no_grad;
      return module(x[i], options().causal(true));
    };
    const std::vector<at::Tensor> expected{run(0), run(1), run(2), run(3)};
    std::vector<std::jthread> threads;
    for (const std::int64_t i : {0, 1, 2, 3}) {
      threads.emplace_back([&, i] {
        for (int repeat = 0; repeat < 10; ++repeat) {
          EXPECT_TRUE(run(i).equal(expected[i]));
        }
      });
    }
  });
}

TEST_P(Modules, NameWhatIsWrongWithAnInput) {
  for_each_module([](const auto& build) {
    auto module = build();
    const at::Tensor x = random({2, 5, 8});
    EXPECT_TRUE(refuses([&] { module(x.mT()); }, {"[batch, length, 8]", "[2, 8, 5]"}));
    EXPECT_TRUE(refuses([&] { module(x.to(at::kDouble)); }, {"Float", "Double"}));
    EXPECT_TRUE(refuses([&] { module(x.to(at::kMeta)); }, {"device", "meta"}));
    EXPECT_TRUE(refuses([&] { module(x, x, x.slice(1, 1)); }, {"[2, 5, 8]", "[2, 4, 8]"}));
    EXPECT_TRUE(refuses([&] { module(x, options().sinks(random({3}))); }, {"sinks", "[3]"}));
  });
}

TEST(ModuleOptions, AreCheckedAndNeverIgnored) {
  EXPECT_TRUE(refuses([] { MultiHeadAttention(10, 3); }, {"divide", "3 and 10"}));
  EXPECT_TRUE(refuses([] { MultiHeadAttention(8, 0); }, {"num_heads", "0"}));
  EXPECT_TRUE(refuses([] { MultiHeadAttention(Options(8, 4).num_kv_heads(3)); }, {"3 and 4"}));
  EXPECT_TRUE(refuses([] { MultiHeadAttention(Options(6, 2).rotary(RotaryOptions())); }, {"even"}));
  EXPECT_TRUE(
      refuses([] { PerHeadMultiHeadAttention(Options(8, 4).num_kv_heads(2)); }, {"grouped"}));
  EXPECT_TRUE(refuses([] { AttentionHead(8, -1); }, {"d_k", "-1"}));
  EXPECT_TRUE(refuses([] { DotProductAttention()(at::ones({1, 1}), AttentionOptions().scale(2)); },
                      {"always 1"}));
}

TEST(ModuleOptions, ArePrinted) {
  EXPECT_EQ(c10::str(MultiHeadAttention(Options(8, 2).num_kv_heads(1).bias(false))),
            "headwise::MultiHeadAttention(d_model=8, num_heads=2, num_kv_heads=1, d_k=4, d_v=4, "
            "bias=false)(\n"
            "  (linear_qkv): torch::nn::Linear(in_features=8, out_features=16, bias=false)\n"
            "  (linear_o): torch::nn::Linear(in_features=8, out_features=8, bias=false)\n)");
  const std::string per_head = c10::str(PerHeadMultiHeadAttention(8, 2));
  EXPECT_NE(per_head.find("(1): headwise::AttentionHead(d_model=8, d_k=4, d_v=4)"),
            std::string::npos);
}

}  // namespace
}  // namespace headwise::test
