// Changing some fields of a recipe.
#include <set>

#include "recipe/fields.h"

namespace headwise::recipe {
namespace {

/// The fields that have no effect in `recipe`, and that it may therefore not set.
std::set<std::string> moot_fields(const Recipe& recipe) {
  const DataOptions& data = recipe.data;
  const TransformerOptions& model = recipe.model;
  const bool is_rotary = model.positions == Positions::Rotary;
  std::set<std::string> moot;
  const auto needs = [&](bool holds, std::initializer_list<const char*> keys) {
    moot.insert(holds ? keys.end() : keys.begin(), keys.end());
  };
  needs(is_rotary, {"model.rotary_base", "model.rotary_pairing", "model.rotary_width",
                    "model.rotary_stretch"});
  needs(is_rotary && model.rotary_stretch != 1,
        {"model.rotary_context", "model.rotary_few_turns", "model.rotary_many_turns"});
  needs(model.qk_norm, {"model.qk_gain"});
  needs(model.mlp != Mlp::None, {"model.mlp_width"});
  needs(data.task != Task::Labels, {"model.tied"});
  needs(!data.is_generated(), {"data.held_out"});
  needs(data.is_generated(), {"data.symbols"});
  needs(!data.is_table(), {"data.length"});
  needs(data.is_table(), {"data.input_tokens"});
  needs(data.task == Task::Pairs, {"data.answer_tokens"});
  return moot;
}

}  // namespace

Recipe with_settings(Recipe recipe, const Settings& settings) {
  const auto apply = [&] {
    for (const auto& [key, value] : settings) {
      recipe.set(key, value);
    }
  };
  const std::set<std::string> moot_before = moot_fields(recipe);
  apply();
  for (const std::string& key : moot_fields(recipe)) {
    if (!moot_before.contains(key)) {
      recipe.set(key, fields_of({}, key).at(key));
    }
  }
  apply();  // what is asked for is never dropped
  return recipe;
}

}  // namespace headwise::recipe
