// From a text, a rule or a table to batches of tokens.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "headwise/data/corpus.h"
#include "headwise/data/table.h"
#include "headwise/model/model.h"

namespace headwise {

/// The arguments of `Transformer`, and what its logits should be. Some data leave the last three
/// undefined.
struct Batch {
  /// Marks a position that has no target.
  static constexpr std::int64_t kNoTarget = -100;

  at::Tensor inputs;    ///< int64 [B,L].
  at::Tensor targets;   ///< int64, with one for each row of logits.
  at::Tensor key_mask;  ///< bool [B,L], false for padding.
  at::Tensor answer;    ///< What a decoder is given, shaped like the targets.
  at::Tensor is_whole;  ///< bool [B], false where the answer had a piece with no token.

  /// With `change` applied to each tensor that is defined.
  Batch each(const std::function<at::Tensor(const at::Tensor&)>& change) const;
  /// With the `answer` that leads up to the targets.
  Batch for_a_decoder() const;
  /// On a CPU, a few batches of rows of like length, each padded only as far as it needs.
  std::vector<Batch> in_parts() const;
  /// How many batches that makes of so many rows.
  static std::int64_t parts_of(std::int64_t rows);
};

/// Sequences to train on and to hold out. The functions below make one, and fill in its fields.
class Dataset {
 public:
  /// The keys of `identity`. The second is there only if the ends of several files are held out.
  static constexpr const char* kTextKey = "the text";
  static constexpr const char* kFilesKey = "the held-out text";
  static constexpr const char* kTableKey = "the table";

  virtual ~Dataset() = default;

  /// Does on the host what a step of so many `batches` needs, since a CUDA graph cannot. It returns
  /// a number for the sizes of their tensors.
  virtual std::int64_t begin_step(std::int64_t batches, std::int64_t sequences);
  /// The step's `index`-th batch, on the data's device. It follows LibTorch's default generators.
  virtual Batch draw(std::int64_t sequences, std::int64_t index) const = 0;
  /// The held-out sequences with the given numbers, which are int64 on the data's device.
  virtual Batch held_out(const at::Tensor& numbers) const = 0;
  /// From now on it holds out what the run with this identity did.
  virtual void follow(const std::map<std::string, std::string>& /*stored*/) {}
  /// About how many tokens of inputs, and of targets, a CPU keeps at once for a batch.
  virtual std::array<double, 2> tokens_in(std::int64_t sequences) const;

  std::shared_ptr<const Tokenizer> tokenizer;         ///< As in `LanguageModel`.
  std::shared_ptr<const Tokenizer> answer_tokenizer;  ///< As in `LanguageModel`.
  /// Tells this data from other data that the same recipe could be given.
  std::map<std::string, std::string> identity;
  std::int64_t context = 0;             ///< For a model whose recipe leaves that to the data.
  std::int64_t sequence_length = 0;     ///< In tokens, on average.
  std::int64_t held_out_sequences = 0;  ///< Their numbers begin with 0.
  bool has_answers = true;              ///< Whether exact accuracy means something.
  Table::Origin origin;                 ///< Of a table.
  std::string held_out_rows;            ///< Those of a table, as lines of JSON.
};

/// Next-token prediction, with the end of each file held out. Throws c10::Error if the text
/// is too short for the model's context, or the model is not causal.
std::shared_ptr<Dataset> text_dataset(Corpus corpus, const Recipe& recipe, at::Device device);

/// `reverse`, `sort`, `recall` or `induction`. No held-out prompt is ever trained on. Throws
/// c10::Error if the task does not fit the model's context.
std::shared_ptr<Dataset> generated_dataset(const Recipe& recipe, at::Device device);

/// `pairs` or `labels`. Its tokens are the table's own, after those of any `base` that is to be
/// fine-tuned. Throws c10::Error, naming the line, for a row that the model cannot take.
std::shared_ptr<Dataset> table_dataset(const Table& table, const Recipe& recipe, at::Device device,
                                       const LanguageModel* base = nullptr);

/// All of a text held out, for scoring: in back-to-back windows of up to `length` tokens.
std::shared_ptr<Dataset> held_out_text(Corpus corpus, std::int64_t length, at::Device device);

/// The same for a table. What the model never saw is left out, and counted in `unseen`.
std::shared_ptr<Dataset> held_out_table(const Table& table, const LanguageModel& model,
                                        Unseen& unseen);

}  // namespace headwise
