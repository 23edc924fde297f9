// The recipes that come with the program.
#pragma once

#include <filesystem>
#include <set>
#include <string>

namespace headwise::program {

/// The file of that name if there is one, or else the shipped recipe.
std::filesystem::path find_recipe(const std::string& name);

/// What a shipped recipe was in earlier releases. Any other file has none.
std::set<std::filesystem::path> earlier_editions(const std::filesystem::path& recipe);

}  // namespace headwise::program
