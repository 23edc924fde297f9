// A table's rows as tokens, and as padded batches.
#include <ATen/ATen.h>

#include <bit>
#include <unordered_set>

#include "data/table/rows.h"
#include "data/token_buffer.h"
#include "headwise/data/dataset.h"
#include "text/pieces.h"

namespace headwise {
namespace {

using data::Row;
using RowSide = std::string_view Row::*;

/// Of the tokens in a cell, with the boundary.
constexpr std::int64_t kLongestCell = 4096;

/// One side of some rows: their tokens back to back, in narrow types.
struct Column {
  /// An input begins with the boundary, and an answer that is no label ends with it.
  Column(const std::vector<const Table*>& tables, RowSide side, const Tokenizer& tokenizer,
         std::int64_t context, at::Device device, Unseen& unseen) {
    const bool has_boundary = tokenizer.decode(0).empty();
    data::TokenBuffer joined;
    std::vector<std::int32_t> sizes;
    std::vector<std::uint8_t> lacks_nothing;
    for (const Table* table : tables) {
      for (const Row row : table->rows()) {
        Unseen lacking;
        std::vector<std::int64_t> cell = tokenizer.encode(row.*side, &lacking);
        if (has_boundary) {
          cell.insert(side == &Row::input ? cell.begin() : cell.end(), 0);
        }
        TORCH_CHECK(std::ssize(cell) <= context, table->place_of(row.line), ": a cell has ",
                    cell.size() - 1, " tokens, but the model has room for ", context - 1);
        joined.append(cell, tokenizer.size());
        longest = std::max<std::int64_t>(longest, sizes.emplace_back(cell.size()));
        lacks_nothing.push_back(lacking.empty() ? 1 : 0);
        for (const auto& [piece, count] : lacking) {
          unseen[piece] += count;
        }
      }
    }
    mean = static_cast<double>(joined.size()) / static_cast<double>(sizes.size());
    joined.append(std::vector<std::int64_t>(longest), tokenizer.size());  // the last one's padding
    tokens = std::move(joined).finish().to(device);
    host_lengths = at::tensor(sizes);
    lengths = host_lengths.to(device);
    starts = (host_lengths.cumsum(0, at::kInt) - host_lengths).to(device);
    is_whole = at::tensor(lacks_nothing).to(device, at::kBool);
  }

  /// The tokens [B,L], which are arbitrary beyond a cell's end, and where they are real.
  std::pair<at::Tensor, at::Tensor> padded(const at::Tensor& rows, std::int64_t length) const {
    const at::Tensor places = at::arange(std::min(length, longest), rows.options());
    return {tokens.take(starts.index_select(0, rows).unsqueeze(1) + places).to(at::kLong),
            places < lengths.index_select(0, rows).unsqueeze(1)};
  }

  /// With their padding, in the part of a batch that has the longest cell.
  double tokens_in(std::int64_t rows) const {
    return static_cast<double>(rows) *
           std::max(mean,
                    static_cast<double>(longest) / static_cast<double>(Batch::parts_of(rows)));
  }

  at::Tensor tokens, starts, lengths, host_lengths, is_whole;
  std::int64_t longest = 1;
  double mean = 0;
};

/// The rows to train on come first, and then those that are held out.
class TableDataset : public Dataset {
 public:
  /// `model` needs only its recipe and its tokens.
  TableDataset(const Table& training, const Table& held_out, const LanguageModel& model,
               at::Device device, Unseen& unseen)
      : has_decoder_(model.recipe.data.head() == Head::Decoder),
        training_rows_(training.size()),
        inputs_({&training, &held_out}, &Row::input, *model.tokenizer, room_in(model), device,
                unseen),
        answers_({&training, &held_out}, &Row::answer, model.written(), room_in(model), device,
                 unseen) {
    text::check_some_is_seen(inputs_.longest > 1, unseen);
    tokenizer = model.tokenizer;
    answer_tokenizer = model.answer_tokenizer;
    sequence_length = std::llround(inputs_.mean + answers_.mean);
    held_out_sequences = held_out.size();
    origin = held_out.origin;
  }

  /// The host draws the rows, so that it knows their length without waiting for a GPU.
  std::int64_t begin_step(std::int64_t batches, std::int64_t sequences) override {
    const at::Tensor rows = at::randint(training_rows_, {batches, sequences}, at::kLong);
    if (!drawn_.defined() || drawn_.sizes() != rows.sizes()) {
      drawn_ = at::empty_like(rows, inputs_.tokens.device());
    }
    drawn_.copy_(rows, /*non_blocking=*/true);
    return drawn_length_ = length_for(rows);
  }

  Batch draw(std::int64_t sequences, std::int64_t index) const override {
    TORCH_CHECK(drawn_.defined() && drawn_.size(1) == sequences,
                "a table's batches need begin_step first");
    return batch_of(drawn_[index], drawn_length_);
  }
  Batch held_out(const at::Tensor& numbers) const override {
    const at::Tensor rows = numbers + training_rows_;
    return batch_of(rows, length_for(rows.cpu()));
  }
  std::array<double, 2> tokens_in(std::int64_t sequences) const override {
    return {inputs_.tokens_in(sequences), answers_.tokens_in(sequences)};
  }

 private:
  static std::int64_t room_in(const LanguageModel& model) { return model.recipe.model.context; }

  /// The least of a few lengths that holds every cell, so that a GPU needs few graphs.
  std::int64_t length_for(const at::Tensor& rows) const {
    constexpr std::int64_t kShortest = 32;
    const at::Tensor both =
        inputs_.host_lengths.take(rows).maximum(answers_.host_lengths.take(rows));
    return static_cast<std::int64_t>(
        std::bit_ceil<std::uint64_t>(std::max(both.max().item<std::int64_t>(), kShortest)));
  }

  Batch batch_of(const at::Tensor& rows, std::int64_t length) const {
    const auto [inputs, real] = inputs_.padded(rows, length);
    const auto [answers, is_scored] = answers_.padded(rows, length);
    const Batch batch{inputs,
                      answers.masked_fill(~is_scored, Batch::kNoTarget),
                      real,
                      {},
                      answers_.is_whole.index_select(0, rows)};
    return has_decoder_ ? batch.for_a_decoder() : batch;
  }

  bool has_decoder_;
  std::int64_t training_rows_;
  Column inputs_;
  Column answers_;
  at::Tensor drawn_;  // [batches, sequences], where a graph reads it
  std::int64_t drawn_length_ = 0;
};

/// It raises `longest` to the number of them.
std::vector<std::string_view> pieces_in(const Table& table, const Row& row, RowSide side, Cut cut,
                                        std::int64_t& longest) {
  std::vector<std::string_view> cell = text::pieces_of(row.*side, cut);
  TORCH_CHECK(std::ssize(cell) < kLongestCell, table.place_of(row.line), ": a cell has ",
              cell.size(), " tokens, but the limit is ", kLongestCell - 1);
  longest = std::max(longest, std::ssize(cell));
  return cell;
}

/// A token for each piece on one side of the table.
std::shared_ptr<const Tokenizer> tokenizer_for(const Table& table, RowSide side, Cut cut,
                                               std::int64_t& longest) {
  std::unordered_set<std::string_view> pieces;
  for (const Row row : table.rows()) {
    const std::vector<std::string_view> cell = pieces_in(table, row, side, cut, longest);
    pieces.insert(cell.begin(), cell.end());
  }
  std::vector<std::string> sorted(cut == Cut::Whole ? 0 : 1);  // the boundary
  sorted.insert(sorted.end(), pieces.begin(), pieces.end());
  std::ranges::sort(sorted);
  return std::make_shared<PieceTokenizer>(cut, std::move(sorted));
}

void check_labels(std::int64_t labels, const Table& table) {
  constexpr std::int64_t kFew = 20;
  TORCH_CHECK(labels <= std::max(kFew, table.size() / 2), table.origin.source, " has ", labels,
              " different labels in ", table.size(),
              " rows; choose the columns with --columns TEXT,LABEL");
}

}  // namespace

std::shared_ptr<Dataset> table_dataset(const Table& table, const Recipe& recipe, at::Device device,
                                       const LanguageModel* base) {
  TORCH_CHECK(recipe.data.is_table(), "the recipe's data.task does not learn from a table");
  const auto cuts_alike = [](const Tokenizer& tokenizer, Cut cut) {
    return text::as_pieces(tokenizer) && text::as_pieces(tokenizer)->cut() == cut;
  };
  const auto [input_cut, answer_cut] = data::cuts_for(recipe.data, table);
  TORCH_CHECK(
      !base || (base->answer_tokenizer && cuts_alike(*base->tokenizer, input_cut) &&
                cuts_alike(base->written(), answer_cut)),
      "data.task, data.input_tokens and data.answer_tokens must be those of the base model");
  const data::SplitTable rows = data::split_by_input(table, recipe.data);
  std::int64_t longest = 0;
  // A token that only held-out inputs have would stay untrained.
  LanguageModel model{recipe, tokenizer_for(rows.training, &Row::input, input_cut, longest),
                      tokenizer_for(table, &Row::answer, answer_cut, longest)};
  for (const Row row : rows.held_out.rows()) {
    pieces_in(rows.held_out, row, &Row::input, input_cut, longest);
  }
  if (answer_cut == Cut::Whole) {
    check_labels(model.answer_tokenizer->size(), table);
  }
  if (base != nullptr) {
    model.tokenizer = extended(base->tokenizer, *model.tokenizer);
    model.answer_tokenizer = extended(base->answer_tokenizer, *model.answer_tokenizer);
  }
  TORCH_CHECK(model.written().size() >= 2, table.origin.source,
              " has only one label, so there is nothing to learn");
  if (std::int64_t& context = model.recipe.model.context; context == 0) {  // with room for later
    context = base ? base->recipe.model.context : std::min(2 * (longest + 1), kLongestCell);
  }
  const std::string fingerprint = rows.fingerprint();  // first, since it needs memory
  Unseen unseen;
  const auto all =
      std::make_shared<TableDataset>(rows.training, rows.held_out, model, device, unseen);
  all->identity = {{Dataset::kTableKey, fingerprint}};
  all->context = model.recipe.model.context;
  data::append_json_lines(rows.held_out, all->held_out_rows);
  return all;
}

std::shared_ptr<Dataset> held_out_table(const Table& table, const LanguageModel& model,
                                        Unseen& unseen) {
  return std::make_shared<TableDataset>(Table(table.origin), table, model,
                                        model.transformer->device(), unseen);
}

}  // namespace headwise
