#include "program/shipped_recipes.h"

#include <c10/util/Exception.h>

#include "program/outputs.h"

namespace headwise::program {
namespace {

std::filesystem::path shipped_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() /
         "share/headwise/models";
}

std::set<std::filesystem::path> recipes_in(const std::filesystem::path& folder) {
  std::set<std::filesystem::path> files;
  std::error_code no_such_folder;
  for (const auto& entry : std::filesystem::directory_iterator(folder, no_such_folder)) {
    if (entry.path().extension() == ".json") {
      files.insert(entry.path());
    }
  }
  return files;
}

}  // namespace

std::filesystem::path find_recipe(const std::string& name) {
  if (std::filesystem::exists(name) && !std::filesystem::is_directory(name)) {
    return name;
  }
  std::set<std::string> names;
  for (const std::filesystem::path& file : recipes_in(shipped_folder())) {
    if (file.stem() == name || file.filename() == name) {
      return file;
    }
    names.insert(file.stem().string());
  }
  TORCH_CHECK(false, "the recipe '", name, "' is not a file, nor one of: ", c10::Join(", ", names));
}

std::set<std::filesystem::path> earlier_editions(const std::filesystem::path& recipe) {
  if (!is_same_file(recipe, shipped_folder() / recipe.filename())) {
    return {};
  }
  return recipes_in(shipped_folder() / "earlier" / recipe.stem());
}

}  // namespace headwise::program
