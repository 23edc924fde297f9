// The one table of a recipe's fields, behind reading, writing, overriding and comparing them.
#pragma once

#include <map>
#include <string>

#include "headwise/train/recipe.h"
#include "io/json.h"

namespace headwise::tasks {

io::Json to_json(Recipe recipe);
Recipe recipe_from_json(const io::Json& json, const std::string& source);

/// Each field that `section` has, such as "model.layers", with its value as text.
std::map<std::string, std::string> fields_in(const std::string& section, const Recipe& recipe);

}  // namespace headwise::tasks
