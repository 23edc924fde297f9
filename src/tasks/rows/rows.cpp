#include "tasks/rows/rows.h"

#include <ATen/ATen.h>

#include <bit>

#include "text/token_buffer.h"

namespace headwise::tasks {

EncodedRows::Sequences::Sequences(
    const Table& table, const std::function<std::vector<std::int64_t>(const Row&)>& encode,
    std::int64_t vocabulary_size, at::Device device)
    : starts(at::empty({table.size()}, at::kInt)), lengths(at::empty_like(starts)) {
  text::TokenBuffer joined;
  auto* start = starts.data_ptr<std::int32_t>();
  auto* length = lengths.data_ptr<std::int32_t>();
  for (const Row row : table.rows()) {
    const std::vector<std::int64_t> one = encode(row);
    *start++ = static_cast<std::int32_t>(joined.size());
    *length++ = static_cast<std::int32_t>(one.size());
    joined.append(one, vocabulary_size);
    longest = std::max(longest, std::ssize(one));
  }
  joined.append(std::vector<std::int64_t>(longest), vocabulary_size);  // for the last one's padding
  tokens = std::move(joined).finish().to(device);
  starts = starts.to(device);
  lengths = lengths.to(device);
}

std::pair<at::Tensor, at::Tensor> EncodedRows::Sequences::padded(const at::Tensor& numbers,
                                                                 std::int64_t length) const {
  const at::Tensor own_lengths = lengths.index_select(0, numbers).unsqueeze(1);
  const std::int64_t width = tokens.is_cpu()
                                 ? std::max<std::int64_t>(own_lengths.max().item<std::int64_t>(), 1)
                                 : std::min(length, longest);
  const at::Tensor places = at::arange(width, numbers.options());
  return {tokens.take(starts.index_select(0, numbers).unsqueeze(1) + places).to(at::kLong),
          places < own_lengths};
}

EncodedRows::EncodedRows(const Table& table, const Vocabulary& inputs, const Vocabulary& answers,
                         std::int64_t context, at::Device device) {
  const auto checked = [&](const Row& row, std::vector<std::int64_t> tokens) {
    TORCH_CHECK(std::ssize(tokens) <= context, table.place_of(row.line), ": a cell has ",
                tokens.size() - 1, " tokens, but the model's context of ", context,
                " has room for ", context - 1);
    return tokens;
  };
  const auto encode_input = [&](const Row& row) {
    std::vector<std::int64_t> tokens = inputs.encode(row.input, unseen_);
    tokens.insert(tokens.begin(), Vocabulary::kBoundary);
    return checked(row, std::move(tokens));
  };
  is_whole_ = at::empty({table.size()}, at::kBool);
  bool* is_whole = is_whole_.data_ptr<bool>();
  const auto encode_answer = [&](const Row& row) {
    Unseen in_answer;
    std::vector<std::int64_t> tokens = answers.encode(row.answer, in_answer);
    if (answers.cut() != Cut::Whole) {
      tokens.push_back(Vocabulary::kBoundary);
    }
    *is_whole++ = in_answer.empty();
    for (const auto& [piece, count] : in_answer) {
      unseen_[piece] += count;
    }
    return checked(row, std::move(tokens));
  };
  inputs_ = {table, encode_input, inputs.size(), device};
  answers_ = {table, encode_answer, answers.size(), device};
  is_whole_ = is_whole_.to(device);
  longer_cells_ = at::maximum(inputs_.lengths.cpu(), answers_.lengths.cpu());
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

std::int64_t EncodedRows::batches_on_cpu(std::int64_t rows) {
  constexpr std::int64_t kLeastRows = 32;  // with fewer, the calls cost more than the padding
  constexpr std::int64_t kMostBatches = 4;
  return std::clamp<std::int64_t>(rows / kLeastRows, 1, kMostBatches);
}

std::vector<RowBatch> EncodedRows::batches(const at::Tensor& numbers, std::int64_t length) const {
  const std::int64_t count = batches_on_cpu(numbers.numel());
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
