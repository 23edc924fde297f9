// Sequences of tokens to learn from: a text, or a generated task.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>

#include "headwise/model/transformer_options.h"
#include "headwise/text/corpus.h"

namespace headwise {

enum class Task : std::uint8_t { Text, Reverse, Sort, Recall, Pairs, Labels };
enum class Tokens : std::uint8_t { Auto, Characters, Words };

/// The `data` part of a recipe; docs/recipes.md describes each field.
struct DataOptions {
  Task task = Task::Text;
  double held_out = 0.1;
  std::int64_t length = 0;  ///< 0: the model's context for a text, and 8 for a task.
  std::int64_t symbols = 10;
  /// For the two columns of a table.
  Tokens input_tokens = Tokens::Auto;
  Tokens answer_tokens = Tokens::Auto;
};

/// Both are int64 [B,L].
struct Batch {
  /// Marks a position that has no target.
  static constexpr std::int64_t kNoTarget = -100;

  at::Tensor inputs;
  at::Tensor targets;
};

class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual std::shared_ptr<const Tokenizer> tokenizer() const = 0;
  /// Tells this data from other data that the same recipe could be given.
  virtual std::string fingerprint() const = 0;
  /// The L of every batch.
  virtual std::int64_t sequence_length() const = 0;
  /// Whether a sequence has one right answer, so that exact accuracy means something.
  virtual bool has_answers() const = 0;

  /// Training sequences, drawn on the data's device from its default generator.
  virtual Batch draw(std::int64_t sequences) const = 0;
  virtual std::int64_t held_out_sequences() const = 0;
  /// The held-out sequences with the given numbers, which are int64 on the data's device.
  virtual Batch held_out(const at::Tensor& numbers) const = 0;
};

/// Next-token prediction, with the end of each file held out. Throws c10::Error if the text
/// is too short for the model's context, or the model is not causal.
std::shared_ptr<Dataset> text_dataset(Corpus corpus, const DataOptions& data,
                                      const TransformerOptions& model, at::Device device);

/// `reverse`, `sort` or `recall`. No held-out prompt is ever trained on. Throws c10::Error if
/// the task does not fit the model's context.
std::shared_ptr<Dataset> generated_dataset(DataOptions data, const TransformerOptions& model,
                                           at::Device device);

}  // namespace headwise
