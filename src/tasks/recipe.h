// The one table of a recipe's fields, behind reading, writing, overriding and comparing them.
#pragma once

#include <map>
#include <string>

#include "headwise/train/recipe.h"
#include "io/json.h"

namespace headwise::tasks {

io::Json to_json(Recipe recipe);
/// A field that the JSON leaves out keeps its value in `recipe`, or in `defaults`.
Recipe recipe_from_json(const io::Json& json, const std::string& source, Recipe recipe = {});
Recipe read_recipe_over(const Recipe& defaults, const std::filesystem::path& path);

/// For fine-tuning: the model is `base`, but for the recipe's own `dropout` and `attention`.
Recipe with_architecture(Recipe recipe, TransformerOptions base);

inline void refuse_options_of_tables(const DataOptions& data) {
  TORCH_CHECK(data.input_tokens == Tokens::Auto && data.answer_tokens == Tokens::Auto,
              "data.input_tokens and data.answer_tokens are for pairs and labels");
}

/// The own name of the field that `Recipe::set` takes `key` for. Throws as that does.
std::string field_name(const std::string& key);

/// Each field that `section` has, such as "model.layers", with its value as text.
std::map<std::string, std::string> fields_in(const std::string& section, const Recipe& recipe);

/// A value as people type it: a word, JSON, or a number that JSON does not allow, such as ".01".
io::Json typed_value(const std::string& text);

}  // namespace headwise::tasks
