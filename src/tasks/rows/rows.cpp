#include "tasks/rows/rows.h"

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include <bit>
#include <set>

#include "headwise/train/dataset.h"

namespace headwise::tasks {

std::array<Table, 2> split_by_input(const Table& table, double share, Cut cut) {
  TORCH_CHECK(share > 0 && share < 1, "data.held_out must be in (0, 1), but is ", share);
  std::vector<std::string> hashes;  // of what the model sees, so that blanks make no new input
  hashes.reserve(table.rows.size());
  for (const Row& row : table.rows) {
    hashes.push_back(c10::sha1(c10::Join("\n", pieces_of(row.input, cut))).str());
  }
  const std::set<std::string> distinct(hashes.begin(), hashes.end());
  const auto wanted =
      std::max<std::int64_t>(std::llround(share * static_cast<double>(distinct.size())), 1);
  TORCH_CHECK(wanted < std::ssize(distinct), table.source, " has ", distinct.size(),
              " distinct inputs, which is too few to hold some out and train on the rest");
  const std::string& first_trained = *std::next(distinct.begin(), wanted);
  std::array<Table, 2> parts{Table{table.source}, Table{table.source}};
  for (std::size_t i = 0; i < hashes.size(); ++i) {
    parts.at(hashes[i] < first_trained ? 1 : 0).rows.push_back(table.rows[i]);
  }
  return parts;
}

EncodedRows::Sequences::Sequences(const std::vector<std::vector<std::int64_t>>& all,
                                  at::Device device) {
  std::vector<std::int64_t> joined;
  std::vector<std::int64_t> sizes;
  for (const std::vector<std::int64_t>& one : all) {
    joined.insert(joined.end(), one.begin(), one.end());
    sizes.push_back(std::ssize(one));
    longest = std::max(longest, sizes.back());
  }
  joined.resize(joined.size() + longest);  // for the padding of the last to read
  tokens = at::tensor(joined).to(device);
  lengths = at::tensor(sizes).to(device);
  starts = lengths.cumsum(0) - lengths;
}

std::pair<at::Tensor, at::Tensor> EncodedRows::Sequences::padded(const at::Tensor& numbers,
                                                                 std::int64_t length) const {
  const at::Tensor own_lengths = lengths.index_select(0, numbers).unsqueeze(1);
  const std::int64_t width = tokens.is_cpu()
                                 ? std::max<std::int64_t>(own_lengths.max().item<std::int64_t>(), 1)
                                 : std::min(length, longest);
  const at::Tensor places = at::arange(width, tokens.options());
  return {tokens.take(starts.index_select(0, numbers).unsqueeze(1) + places), places < own_lengths};
}

EncodedRows::EncodedRows(const Table& table, const Vocabulary& inputs, const Vocabulary& answers,
                         std::int64_t context, at::Device device) {
  std::vector<std::vector<std::int64_t>> all_inputs;
  std::vector<std::vector<std::int64_t>> all_answers;
  std::vector<std::int64_t> is_whole;
  std::vector<std::int64_t> longer_cells;
  for (const Row& row : table.rows) {
    std::vector<std::int64_t>& input = all_inputs.emplace_back(inputs.encode(row.input, unseen_));
    input.insert(input.begin(), Vocabulary::kBoundary);
    Unseen in_answer;
    std::vector<std::int64_t>& answer =
        all_answers.emplace_back(answers.encode(row.answer, in_answer));
    if (answers.cut() != Cut::Whole) {
      answer.push_back(Vocabulary::kBoundary);
    }
    is_whole.push_back(in_answer.empty() ? 1 : 0);
    for (const auto& [piece, count] : in_answer) {
      unseen_[piece] += count;
    }
    const std::int64_t longer =
        longer_cells.emplace_back(std::max(std::ssize(input), std::ssize(answer)));
    TORCH_CHECK(longer <= context, table.source, ", line ", row.line, ": a cell has ", longer - 1,
                " tokens, but the model's context of ", context, " has room for ", context - 1);
  }
  inputs_ = {all_inputs, device};
  answers_ = {all_answers, device};
  is_whole_ = at::tensor(is_whole).to(device, at::kBool);
  longer_cells_ = at::tensor(longer_cells);
}

double EncodedRows::mean_tokens() const {
  return static_cast<double>(inputs_.tokens.numel() + answers_.tokens.numel()) /
         static_cast<double>(size());
}

at::Tensor EncodedRows::targets_in(const at::Tensor& numbers) const {
  return answers_.lengths.index_select(0, numbers).sum();
}

std::int64_t EncodedRows::length_for(const at::Tensor& numbers) const {
  constexpr std::uint64_t kShortest = 32;
  const auto needed = longer_cells_.take(numbers).max().item<std::int64_t>();
  return static_cast<std::int64_t>(std::bit_ceil(std::max<std::uint64_t>(needed, kShortest)));
}

std::vector<RowBatch> EncodedRows::batches(const at::Tensor& numbers, std::int64_t length) const {
  constexpr std::int64_t kLeastRows =
      32;  // in a smaller batch, the calls cost more than the padding
  constexpr std::int64_t kMostBatches = 4;
  const std::int64_t count = std::min(numbers.numel() / kLeastRows, kMostBatches);
  if (!numbers.is_cpu() || count < 2) {
    return {batch(numbers, length)};
  }
  const at::Tensor lengths =
      inputs_.lengths.index_select(0, numbers) + answers_.lengths.index_select(0, numbers);
  std::vector<RowBatch> all;
  for (const at::Tensor& part :
       numbers.take(lengths.argsort(/*stable=*/true, 0, false)).chunk(count)) {
    all.push_back(batch(part, length));
  }
  return all;
}

RowBatch EncodedRows::batch(const at::Tensor& numbers, std::int64_t length) const {
  const auto [inputs, real] = inputs_.padded(numbers, length);
  const auto [answers, is_scored] = answers_.padded(numbers, length);
  return {inputs, real, answers.masked_fill(~is_scored, Batch::kNoTarget),
          is_whole_.index_select(0, numbers)};
}

}  // namespace headwise::tasks
