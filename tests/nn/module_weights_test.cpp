// `load_module` and `save_module`, on models that hold headwise's modules among others.
#include <torch/nn/modules/batchnorm.h>
#include <torch/serialize.h>

#include "headwise/headwise.h"
#include "headwise/model/transformer.h"
#include "headwise/train/trainer.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

struct UsersModel : torch::nn::Module {
  explicit UsersModel(AttentionForm form = AttentionForm::Fused) {
    const auto biases = MultiHeadAttentionOptions(8, 2).bias(false).output_bias(true);
    if (form == AttentionForm::Fused) {
      register_module("either", MultiHeadAttention(biases));
    } else {
      register_module("either", PerHeadMultiHeadAttention(biases));
    }
    register_module("grouped", MultiHeadAttention(MultiHeadAttentionOptions(8, 4).num_kv_heads(2)));
    register_module("cross", MultiHeadAttention(MultiHeadAttentionOptions(8, 2).kdim(3)));
    register_module("head", AttentionHead(8, 3));
    register_module("layer", TransformerDecoderLayer(
                                 TransformerLayerOptions(8, 2).dim_feedforward(4).attention(form)));
    register_module("module", Transformer(TransformerOptions{
                                  .vocab_size = 5, .layers = 1, .width = 8, .attention = form}));
    register_module("norm", torch::nn::BatchNorm1d(8))->forward(at::randn({4, 8}));
    register_parameter("tied", register_parameter("table", at::randn({5, 8})));
  }
};

StateDict saved_state(const torch::nn::Module& module) {
  const ScratchFolder folder;
  save_module(module, folder / "saved.safetensors");
  return load_tensors(folder / "saved.safetensors");
}

void expect_same_weights(const torch::nn::Module& actual, const torch::nn::Module& expected) {
  const StateDict found = saved_state(actual);
  const StateDict wanted = saved_state(expected);
  ASSERT_EQ(found.size(), wanted.size());
  for (const auto& [name, tensor] : wanted) {
    EXPECT_TRUE(close(found.at(name), tensor, 0)) << name;
  }
}

StateDict with_prefix(const std::string& prefix, const StateDict& state) {
  StateDict renamed;
  for (const auto& [name, tensor] : state) {
    renamed[prefix + name] = tensor;
  }
  return renamed;
}

void train_a_step(const std::shared_ptr<torch::nn::Module>& model,
                  const std::filesystem::path& directory) {
  const auto loss = [&](std::int64_t /*batch*/) {
    at::Tensor sum = at::zeros({});
    for (const at::Tensor& parameter : model->parameters()) {
      sum = sum + parameter.square().sum();
    }
    return sum;
  };
  Trainer({.model = model, .loss = loss}, {.steps = 1, .warmup = 0}, {directory}).run();
}

TEST(ModuleWeights, LoadWhateverWasWrittenIntoEitherForm) {
  for (const AttentionForm from : {AttentionForm::Fused, AttentionForm::PerHead}) {
    const ScratchFolder folder;
    const auto model = std::make_shared<UsersModel>(from);
    train_a_step(model, folder.path());
    save_module(*model, folder / "saved.safetensors");
    torch::save(std::static_pointer_cast<torch::nn::Module>(model), folder / "archive.pt");
    for (const AttentionForm to : {AttentionForm::Fused, AttentionForm::PerHead}) {
      for (const auto& [file, prefix] : {std::pair{"saved.safetensors", ""},
                                         {"model.safetensors", ""},
                                         {"checkpoint.safetensors", "model"},
                                         {"archive.pt", ""}}) {
        SCOPED_TRACE(file);
        UsersModel loaded(to);
        load_module(loaded, folder / file, prefix);
        expect_same_weights(loaded, *model);
        EXPECT_EQ(loaded.named_buffers()["norm.num_batches_tracked"].item<int>(), 1);
      }
    }
  }
}

TEST(ModuleWeights, AModuleLoadsWhatTheTrainerWroteForIt) {
  const ScratchFolder folder;
  MultiHeadAttention trained(8, 2);
  train_a_step(trained.ptr(), folder.path());
  PerHeadMultiHeadAttention loaded(8, 2);
  loaded->load_state_dict(load_safetensors(folder / "model.safetensors"));
  const at::Tensor x = at::randn({3, 8});
  EXPECT_TRUE(close(loaded(x), trained(x)));
}

TEST(ModuleWeights, TheFirstReleasesFilesLoad) {
  const std::filesystem::path folder = HEADWISE_TESTS "/train/version-1";
  const TransformerOptions options{
      .vocab_size = 8, .context = 6, .layers = 1, .heads = 2, .width = 16, .mlp_width = 8};
  Transformer from_weights(options);
  Transformer from_checkpoint(options);
  load_module(*from_weights, folder / "model.safetensors");
  load_module(*from_checkpoint, folder / "checkpoint.safetensors", "model.");
  expect_same_weights(*from_checkpoint, *from_weights);
}

TEST(ModuleWeights, WrappersAreSeenThrough) {
  const UsersModel model;
  const StateDict state = saved_state(model);
  StateDict compiled_in_part;
  for (const auto& [name, tensor] : state) {
    compiled_in_part[name.starts_with("layer.") ? "layer._orig_mod." + name.substr(6) : name] =
        tensor;
  }
  for (const auto& [given, prefix] :
       {std::pair{with_prefix("module.", state), ""},
        {with_prefix("_orig_mod.module.", compiled_in_part), ""},
        {with_prefix("ema.module.net._orig_mod.", state), "ema.net"}}) {
    UsersModel loaded;
    load_module(loaded, given, prefix);
    expect_same_weights(loaded, model);
  }
}

TEST(ModuleWeights, ATiedWeightNeedsOneNameAndOneValue) {
  UsersModel model;
  StateDict state = saved_state(UsersModel());
  state["tied"] = state["table"] + 1;
  EXPECT_TRUE(refuses([&] { load_module(model, state); }, {"table and tied differ"}));
  state.erase("table");
  load_module(model, state);
  EXPECT_TRUE(close(model.named_parameters()["table"], state["tied"], 0));
}

TEST(ModuleWeights, AMismatchIsBriefInTheFilesNamesAndChangesNothing) {
  UsersModel model;
  UsersModel before;
  load_module(before, saved_state(model));
  StateDict state = with_prefix("net.module.", saved_state(UsersModel()));
  EXPECT_TRUE(refuses([&] { load_module(model, state); }, {"more are missing", "prefix \"net\""}));
  EXPECT_TRUE(refuses([&] { load_module(model, state, "nett"); }, {"no name starts with nett"}));
  state["net.module.table"] = at::ones({2});
  EXPECT_TRUE(refuses([&] { load_module(model, state, "net"); },
                      {"net.module.table must be [5, 8], but is [2]"}));
  expect_same_weights(model, before);

  TransformerEncoderLayer layer(8, 2);
  const StateDict few{{"self_attn.in_proj_weight", at::ones({3, 3})}};
  EXPECT_TRUE(refuses([&] { layer->load_state_dict(few); },
                      {"self_attn.in_proj_weight must be [24, 8]", "linear1.bias is missing"}));
}

TEST(LoadOptions, RenameAndExcuseOnlyWhatTheyNameAndSayWhatWasLeft) {
  torch::nn::Module model;
  const auto body = model.register_module("body", torch::nn::Linear(2, 2));
  const auto head = model.register_module("head", torch::nn::Linear(2, 3));
  const at::Tensor first_head = head->weight.detach().clone();
  const StateDict state{{"net.trunk.weight", at::ones({2, 2})},
                        {"net.trunk.bias", at::ones({2})},
                        {"net.head.weight", at::ones({9, 2})},
                        {"net.pooler.bias", at::ones({2})}};
  const LoadOptions all{.rename =
                            [](std::string name) {
                              c10::ReplaceAll(name, "trunk", "body");
                              return name;
                            },
                        .prefix = "net",
                        .may_be_missing = {"head"},
                        .may_be_unused = {"net.pooler", "net.head.weight"}};
  const auto refused = [&](const std::function<void(LoadOptions&)>& change, const char* words) {
    LoadOptions options = all;
    change(options);
    return refuses([&] { load_module(model, state, options); }, {words});
  };
  EXPECT_TRUE(refused([](LoadOptions& x) { x.rename = {}; }, "net.body.bias is missing"));
  EXPECT_TRUE(
      refused([](LoadOptions& x) { x.may_be_missing = {"hea"}; }, "net.head.bias is missing"));
  EXPECT_TRUE(refused([](LoadOptions& x) { x.may_be_unused = {"net.head"}; },
                      "net.pooler.bias is not expected"));
  EXPECT_TRUE(refused([](LoadOptions& x) { x.may_be_unused = {"net.pooler"}; }, "must be [3, 2]"));
  EXPECT_TRUE(refused([](LoadOptions& x) { x.rename = [](const auto&) { return "x"; }; },
                      "are renamed to x"));
  EXPECT_FALSE(body->bias.eq(1).any().item<bool>());

  const LeftOver left = load_module(model, state, all);
  EXPECT_EQ(left.missing, std::vector<std::string>({"head.bias", "head.weight"}));
  EXPECT_EQ(left.unused, std::vector<std::string>({"net.head.weight", "net.pooler.bias"}));
  EXPECT_TRUE(holds(body->weight, {1, 1, 1, 1}) && head->weight.equal(first_head));
}

}  // namespace
}  // namespace headwise::test
