// The one list of a recipe's fields, behind reading, writing, overriding and comparing them.
#pragma once

#include <map>
#include <string>

#include "headwise/recipe/recipe.h"
#include "io/json.h"

namespace headwise::recipe {

io::Json to_json(Recipe recipe);
/// A field that the JSON leaves out keeps its value in `recipe`.
Recipe from_json(const io::Json& json, const std::string& source, Recipe recipe = {});

/// Fields of a recipe, with their values as text.
using Settings = std::vector<std::pair<std::string, std::string>>;

/// Any other field that the settings leave with no effect goes back to its default.
Recipe with_settings(Recipe recipe, const Settings& settings);

/// The own name of the field that `Recipe::set` takes `key` for. Throws as that does.
std::string field_name(const std::string& key);

/// Each field, such as "model.layers", whose key begins with `prefix`; with its value as text.
std::map<std::string, std::string> fields_of(Recipe recipe, const std::string& prefix = "");

/// A value as people type it: a word, JSON, or a number that JSON does not allow, such as ".01".
io::Json typed_value(const std::string& text);

}  // namespace headwise::recipe
