// A table's rows as tokens, and as padded batches.
#pragma once

#include <ATen/core/Tensor.h>

#include "tasks/rows/table.h"

namespace headwise::tasks {

/// Of the tokens in a cell, with the boundary.
constexpr std::int64_t kLongestCell = 4096;

struct RowBatch {
  at::Tensor inputs;    // [B,S]: the boundary, the input, and padding
  at::Tensor real;      // [B,S], false for padding
  at::Tensor targets;   // [B,L]: the answer and the boundary, or the label; then Batch::kNoTarget
  at::Tensor is_whole;  // [B], false where the answer had a piece with no token
};

class EncodedRows {
 public:
  /// Throws, naming its line, for a row with more than `context` tokens on either side.
  EncodedRows(const Table& table, const Vocabulary& inputs, const Vocabulary& answers,
              std::int64_t context, at::Device device);

  std::int64_t size() const { return is_whole_.numel(); }
  double mean_tokens() const;
  const Unseen& unseen() const { return unseen_; }
  /// Whether the model saw nothing of any input.
  bool has_no_inputs() const { return inputs_.longest == 1; }
  /// How many targets the rows with these numbers have.
  at::Tensor targets_in(const at::Tensor& numbers) const;

  /// The least of a few lengths that holds every cell of these rows. `numbers` are on the host.
  std::int64_t length_for(const at::Tensor& numbers) const;
  /// The rows with these numbers. A CPU gets a few batches of rows of like length, each padded only
  /// as far as it needs. A GPU gets one batch, whose sizes depend only on their `length_for`.
  std::vector<RowBatch> batches(const at::Tensor& numbers, std::int64_t length) const;
  /// How many batches a CPU makes of so many rows.
  static std::int64_t batches_on_cpu(std::int64_t rows);

 private:
  /// Sequences of tokens, back to back.
  struct Sequences {
    Sequences() = default;
    /// `encode` gives a row's tokens, which are below `vocabulary_size`.
    Sequences(const Table& table,
              const std::function<std::vector<std::int64_t>(const Row&)>& encode,
              std::int64_t vocabulary_size, at::Device device);
    /// The tokens [B,L], which are arbitrary beyond a sequence's end, and where they are real.
    std::pair<at::Tensor, at::Tensor> padded(const at::Tensor& numbers, std::int64_t length) const;

    at::Tensor tokens;  // these three in narrow types
    at::Tensor starts;
    at::Tensor lengths;
    std::int64_t longest = 1;
  };

  RowBatch batch(const at::Tensor& numbers, std::int64_t length) const;

  Sequences inputs_;
  Sequences answers_;
  at::Tensor is_whole_;
  at::Tensor longer_cells_;  // the length of each row's, on the host
  Unseen unseen_;
};

}  // namespace headwise::tasks
