// A recipe names the data, the model and the training run. docs/recipes.md gives the format.
#pragma once

#include <filesystem>
#include <string>

#include "headwise/recipe/train_options.h"
#include "headwise/recipe/transformer_options.h"

namespace headwise {

enum class Task : std::uint8_t { Text, Reverse, Sort, Recall, Induction, Pairs, Labels };
enum class Tokens : std::uint8_t { Auto, Characters, Words };

/// The `data` part of a recipe; docs/recipes.md describes each field.
struct DataOptions {
  Task task = Task::Text;
  double held_out = 0.1;
  std::int64_t length = 0;  ///< 0: the model's context for a text, and 8 for a generated task.
  std::int64_t symbols = 10;
  Tokens input_tokens = Tokens::Auto;
  Tokens answer_tokens = Tokens::Auto;

  /// Throws c10::Error for a field that is set though the task does not use it.
  void check() const;
  /// What the task needs of a model.
  Head head() const;
  bool is_table() const { return head() != Head::NextToken; }
  bool is_generated() const { return !is_table() && task != Task::Text; }
};

/// The data, the model and the training run.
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
/// their `defaults`. Throws c10::Error as `Recipe::set` does, naming the file.
Recipe read_recipe(const std::filesystem::path& path, const Recipe& defaults = {});

}  // namespace headwise
