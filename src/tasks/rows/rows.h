// Rows of an input and its answer, from text to padded batches.
#pragma once

#include <ATen/core/Tensor.h>

#include "tasks/rows/vocabulary.h"

namespace headwise::tasks {

/// Of the tokens in a cell, with the boundary.
constexpr std::int64_t kLongestCell = 4096;

struct Row {
  std::string input;
  std::string answer;
  std::int64_t line = 0;  // in its file, for messages
};

struct Table {
  std::string source;
  std::vector<Row> rows;
};

/// Holds out `share` of the distinct inputs, chosen by a hash, with all the rows that have them.
/// Gives the rows to train on and then those. Throws if either part would be empty.
std::array<Table, 2> split_by_input(const Table& table, double share, Cut cut);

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
  /// How many targets the rows with these numbers have.
  at::Tensor targets_in(const at::Tensor& numbers) const;

  /// The least of a few lengths that holds every cell of these rows. `numbers` are on the host.
  std::int64_t length_for(const at::Tensor& numbers) const;
  /// The rows with these numbers. A CPU gets a few batches of rows of like length, each padded only
  /// as far as it needs. A GPU gets one batch, whose sizes depend only on their `length_for`.
  std::vector<RowBatch> batches(const at::Tensor& numbers, std::int64_t length) const;

 private:
  /// Sequences of tokens, back to back.
  struct Sequences {
    Sequences() = default;
    Sequences(const std::vector<std::vector<std::int64_t>>& all, at::Device device);
    /// The tokens [B,L], which are arbitrary beyond a sequence's end, and where they are real.
    std::pair<at::Tensor, at::Tensor> padded(const at::Tensor& numbers, std::int64_t length) const;

    at::Tensor tokens;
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
