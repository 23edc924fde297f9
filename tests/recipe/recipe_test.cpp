#include "headwise/recipe/recipe.h"

#include "headwise/train/language_model.h"
#include "recipe/fields.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

TEST(Recipes, ThatShipAreValid) {
  int count = 0;
  for (const auto& file :
       std::filesystem::recursive_directory_iterator(HEADWISE_TESTS "/../models")) {
    if (file.is_directory()) {
      continue;
    }
    Recipe recipe = read_recipe(file.path());
    recipe.model.vocab_size = 65;  // the data gives this, and a context that is 0
    recipe.model.context = std::max<std::int64_t>(recipe.model.context, 1);
    recipe.model.check();
    recipe.train.check();
    EXPECT_EQ(recipe::to_json(recipe::from_json(recipe::to_json(recipe), "")),
              recipe::to_json(recipe));
    ++count;
  }
  EXPECT_GE(count, 6);
}

TEST(Recipes, MayHaveAMarkAndComments) {
  const ScratchFolder folder;
  const Recipe recipe = read_recipe(folder.write("r.json",
                                                 "\xEF\xBB\xBF// mine\r\n{\"model\": {\"norm\": "
                                                 "\"rms\"}, /* 2 */ \"train\": {\"steps\": 2e3}}"));
  EXPECT_EQ(recipe.model.norm, Norm::Rms);
  EXPECT_EQ(recipe.train.steps, 2000);
}

TEST(Recipes, NameTheirFaults) {
  const ScratchFolder folder;
  const auto refused = [&](std::string_view json, std::string_view words) {
    return refuses([&] { read_recipe(folder.write("r.json", json)); }, {"r.json", words});
  };
  EXPECT_TRUE(refused(R"({"model": {"layrs": 2}})", "did you mean model.layers"));
  EXPECT_TRUE(refused(R"({"model": {"steps": 2}})", "did you mean train.steps"));
  EXPECT_TRUE(refused(R"({"layers": 2})", "layers goes inside model"));
  EXPECT_TRUE(refused(R"({"model": {"layers": 2.5}})", "whole number"));
  EXPECT_TRUE(refused(R"({"model": {"mlp": "tanh"}})", "gelu, gelu-tanh, relu"));
  EXPECT_TRUE(refused(R"({"model": {"layers": 1, "layers": 2}})", "twice"));
  EXPECT_TRUE(refused("{\n\"model\": }", "line 2"));
  EXPECT_TRUE(refused("[]", "object"));
  EXPECT_TRUE(refused("", "empty"));
}

TEST(Recipes, CanBeOverriddenFromText) {
  Recipe recipe;
  recipe.set("model.positions", "alibi");
  recipe.set("scaled", "off");
  recipe.set("learning_rate", "3e-4");
  recipe.set("seed", "9007199254740993");
  recipe.set("muon_rate", ".01");
  recipe.set("clip", "2.");
  EXPECT_EQ(recipe.train.muon_rate, 0.01);
  EXPECT_EQ(recipe.train.clip, 2);
  EXPECT_EQ(recipe.model.positions, Positions::Alibi);
  EXPECT_FALSE(recipe.model.scaled);
  EXPECT_EQ(recipe.train.learning_rate, 3e-4);
  EXPECT_EQ(recipe.train.seed, 9007199254740993);
  EXPECT_TRUE(refuses([&] { recipe.set("droput", "0.1"); }, {"did you mean model.dropout"}));
  EXPECT_TRUE(refuses([&] { recipe.set("lr", "0.1"); }, {"did you mean train.learning_rate"}));
  EXPECT_TRUE(refuses([&] { recipe.set("steps", "many"); }, {"train.steps", "many"}));
}

TEST(Recipes, TooLargeForMemoryAreRefused) {
  const auto data = generated_dataset({.data = {.task = Task::Sort}}, at::kCPU);
  for (const char* key : {"width", "layers", "batch", "context"}) {
    Recipe recipe;
    recipe.set(key, "2000000000");
    EXPECT_TRUE(refuses([&] { new_language_model(recipe, *data, at::kCPU); }, {"too large", "GB"}));
  }
}

TEST(Schedule, WarmsUpAndThenDecays) {
  TrainOptions options{.steps = 110, .warmup = 10, .final_share = 0.1};
  EXPECT_DOUBLE_EQ(options.schedule(0), 0.1);
  EXPECT_DOUBLE_EQ(options.schedule(10), 1);
  EXPECT_DOUBLE_EQ(options.schedule(60), 0.55);
  EXPECT_DOUBLE_EQ(options.schedule(110), 0.1);
  options.decay = Decay::Linear;
  options.decay_share = 0.4;
  EXPECT_DOUBLE_EQ(options.schedule(70), 1);
  EXPECT_DOUBLE_EQ(options.schedule(100), 0.325);
}

}  // namespace
}  // namespace headwise::test
