#include <ATen/ATen.h>
#include <c10/util/hash.h>
#include <torch/utils.h>

#include <set>

#include "headwise/nn/module_weights.h"
#include "io/files.h"
#include "nn/weights/parts.h"
#include "tasks/recipe.h"
#include "tasks/rows/row_model.h"
#include "train/memory.h"

namespace headwise::tasks {
namespace {

/// Lines of several words are sentences, which a few thousand rows are too few to learn to spell.
bool are_sentences(const Table& table) {
  constexpr std::size_t kLeastWords = 4;
  std::size_t words = 0;
  for (const Row& row : table.rows) {
    words += pieces_of(row.input, Cut::Words).size();
  }
  return words >= kLeastWords * table.rows.size();
}

std::array<Cut, 2> cuts_for(const DataOptions& data, const Table& table) {
  const bool labels = data.task == Task::Labels;
  TORCH_CHECK(!labels || data.answer_tokens == Tokens::Auto,
              "data.answer_tokens is for pairs; a label is one token");
  const bool words = data.input_tokens == Tokens::Auto ? labels && are_sentences(table)
                                                       : data.input_tokens == Tokens::Words;
  const Cut of_pairs = data.answer_tokens == Tokens::Words ? Cut::Words : Cut::Characters;
  return {words ? Cut::WordsAndPunctuation : Cut::Characters, labels ? Cut::Whole : of_pairs};
}

/// Also raises `longest` to the most tokens in a cell.
Vocabulary vocabulary_of(const Table& table, std::string Row::* column, Cut cut,
                         std::int64_t& longest) {
  std::set<std::string> all;
  for (const Row& row : table.rows) {
    const std::vector<std::string> pieces = pieces_of(row.*column, cut);
    TORCH_CHECK(std::ssize(pieces) < kLongestCell, table.source, ", line ", row.line,
                ": a cell has ", pieces.size(), " tokens, but the limit is ", kLongestCell - 1);
    longest = std::max(longest, std::ssize(pieces));
    all.insert(pieces.begin(), pieces.end());
  }
  return {cut, {all.begin(), all.end()}};
}

void check_labels(const Vocabulary& labels, const Table& table) {
  constexpr std::int64_t kFew = 20;
  TORCH_CHECK(labels.size() >= 2, table.source,
              " has only one label, so there is nothing to learn");
  TORCH_CHECK(labels.size() <= std::max(kFew, std::ssize(table.rows) / 2), table.source, " has ",
              labels.size(), " different labels in ", table.rows.size(),
              " rows; choose the columns with --columns TEXT,LABEL");
}

void check_fits(const RowModel& model, std::int64_t longest) {
  TransformerOptions both = model.recipe.model;
  both.vocab_size = model.inputs.size() + model.answers.size();
  both.check();
  model.recipe.train.check();
  // As a bound: weights, gradients, two moments and a copy, for an encoder and a larger decoder.
  constexpr double kStacks = 2.5;
  const double parameters = kStacks * both.parameter_count();
  both.vocab_size = model.answers.size();
  const double tokens =
      static_cast<double>(model.recipe.train.batch) * static_cast<double>(longest);
  constexpr double kBytesOfModulesInALayer = 3e4;
  train::check_fits_in_memory(
      (5 * parameters + tokens * both.activations_per_token()) * sizeof(float) +
          kBytesOfModulesInALayer * static_cast<double>(both.layers),
      "this model is too large: training it", "; lower model.width, model.layers or train.batch");
}

std::string as_json_lines(const Table& table) {
  std::string lines;
  for (const Row& row : table.rows) {
    lines += nlohmann::ordered_json{{"input", row.input}, {"answer", row.answer}}.dump() + '\n';
  }
  return lines;
}

/// The sum of `figure(logits, batch)` over the batches that hold the rows with these `numbers`.
template <class Figure>
at::Tensor sum_over_batches(const RowNetwork& network, const EncodedRows& rows,
                            const at::Tensor& numbers, std::int64_t length, const Figure& figure) {
  std::vector<at::Tensor> each;
  for (const RowBatch& batch : rows.batches(numbers, length)) {
    each.push_back(figure(network.forward(batch), batch));
  }
  return at::stack(each).sum(0);
}

at::Tensor loss_of_batch(const at::Tensor& logits, const RowBatch& batch) {
  return summed_loss(logits, batch.targets);
}

at::Tensor totals_of_batch(const at::Tensor& logits, const RowBatch& batch) {
  return totals_of(logits, batch.targets, batch.is_whole);
}

}  // namespace

RowPlan plan_for(const Recipe& recipe, const Table& table) {
  TORCH_CHECK(recipe.data.length == 0 && recipe.data.symbols == DataOptions().symbols,
              "data.length and data.symbols are not for a table, whose rows give the sizes");
  TORCH_CHECK(recipe.data.task == Task::Pairs || recipe.model.tied,
              "model.tied is not for labels, which have no embedding");
  const auto [input_cut, answer_cut] = cuts_for(recipe.data, table);
  const auto [training, held_out] = split_by_input(table, recipe.data.held_out, input_cut);
  std::int64_t longest = 0;
  vocabulary_of(held_out, &Row::input, input_cut,
                longest);  // whose own tokens would stay untrained
  RowPlan plan{{recipe, vocabulary_of(training, &Row::input, input_cut, longest),
                vocabulary_of(table, &Row::answer, answer_cut, longest)},
               training,
               held_out};
  if (answer_cut == Cut::Whole) {
    check_labels(plan.model.answers, table);
  }
  if (std::int64_t& context = plan.model.recipe.model.context; context == 0) {
    context = std::min(2 * (longest + 1), kLongestCell);  // with room for longer inputs later
  }
  check_fits(plan.model, longest + 1);
  return plan;
}

Objective row_objective(RowPlan& plan, at::Device device,
                        const std::function<void(double)>& on_progress) {
  RowModel& model = plan.model;
  const TrainOptions options = model.recipe.train;
  torch::manual_seed(options.seed);
  // The per-head form starts from the fused one's weights, so that the two can be compared.
  TransformerOptions fused = model.recipe.model;
  fused.attention = AttentionForm::Fused;
  const RowNetwork first(fused, model.inputs, model.answers);
  model.network = std::make_shared<RowNetwork>(model.recipe.model, model.inputs, model.answers);
  load_module(*model.network, nn::copies_of(nn::parts_of(first)));
  model.network->to(device);

  const auto training = std::make_shared<const EncodedRows>(model.encoded(plan.training));
  const auto held_out = std::make_shared<const EncodedRows>(model.encoded(plan.held_out));
  plan.mean_tokens = std::llround(training->mean_tokens());
  const auto held_out_lines = std::make_shared<const std::string>(as_json_lines(plan.held_out));
  Objective objective{.model = model.network,
                      .hidden_matrices = model.network->hidden_matrices(),
                      .identity = fields_in("model", model.recipe)};
  objective.identity.merge(fields_in("data", model.recipe));
  objective.identity["the table"] =
      c10::str(training->size() + held_out->size(), " rows with hash ",
               c10::sha1(as_json_lines(plan.training) + *held_out_lines).str().substr(0, 16));
  objective.shares_batches = true;
  const ProcessGroup group;
  // The host draws a step's rows, so that it knows their length without waiting for a GPU.
  const at::Tensor drawn =
      at::empty({options.accumulation, options.batch}, at::device(device).dtype(at::kLong));
  const auto length = std::make_shared<std::int64_t>();
  objective.begin_step = [=](std::int64_t /*steps_done*/) {
    const at::Tensor numbers = at::randint(training->size(), drawn.sizes(), at::kLong);
    drawn.copy_(numbers, /*non_blocking=*/true);
    return *length = training->length_for(numbers);
  };
  objective.loss = [=, network = model.network](std::int64_t batch) {
    const at::Tensor numbers = drawn[batch % options.accumulation];
    return loss_of_share(
        group, batch, numbers, training->targets_in(numbers), [&](const at::Tensor& own) {
          return sum_over_batches(*network, *training, own, *length, loss_of_batch);
        });
  };
  objective.evaluate = [=](bool whole) {
    return score(model, *held_out, whole ? INT64_MAX : options.eval_sequences,
                 {on_progress, group});
  };
  objective.export_model = [=](const std::filesystem::path& directory) {
    save_row_model(model, directory);
    io::write_atomically(directory / kHeldOutFile, *held_out_lines);
  };
  objective.exported_files = {kHeldOutFile};
  return objective;
}

Evaluation score(const RowModel& model, const EncodedRows& rows, std::int64_t wanted,
                 const Scoring& scoring) {
  const std::int64_t count = std::min(wanted, rows.size());
  const at::Tensor totals = scoring.sum_over(
      count, rows.size(), model.recipe.train.batch, model.device(), [&](const at::Tensor& numbers) {
        return sum_over_batches(*model.network, rows, numbers, rows.length_for(numbers.cpu()),
                                totals_of_batch);
      });
  TORCH_CHECK(totals[1].item<double>() > 0, "no row has a label that the model knows");
  return {(totals[0] / totals[1]).item<double>(), (totals[2] / count).item<double>()};
}

}  // namespace headwise::tasks
