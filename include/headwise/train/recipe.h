// A recipe names the data, the model and the training run. docs/recipes.md gives the format.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "headwise/model/transformer_options.h"
#include "headwise/train/dataset.h"
#include "headwise/train/train_options.h"

namespace headwise {

struct Recipe {
  std::string description;
  DataOptions data;
  TransformerOptions model;
  TrainOptions train;

  /// Sets the field "model.layers", or just "layers", from text. Throws c10::Error for a value
  /// of the wrong kind, or for an unknown key, suggesting the nearest.
  void set(const std::string& key, const std::string& value);
};

/// Reads JSON, which may have comments and a byte order mark. Fields that it leaves out keep
/// their defaults. Throws c10::Error as `Recipe::set` does, naming the file.
Recipe read_recipe(const std::filesystem::path& path);

}  // namespace headwise
