#include <ATen/ATen.h>
#include <fcntl.h>
#include <torch/utils.h>

#include <unordered_set>

#include "headwise/nn/module_weights.h"
#include "io/files.h"
#include "nn/weights/parts.h"
#include "tasks/recipe.h"
#include "tasks/rows/row_model.h"
#include "train/checkpoint.h"
#include "train/memory.h"

namespace headwise::tasks {
namespace {

/// What one column of a table has, in pieces.
struct Column {
  std::unordered_set<std::string_view> pieces;
  std::int64_t longest = 0;
  double total = 0;

  void add(const Table& table, std::string_view Row::* side, Cut cut) {
    for (const Row row : table.rows()) {
      const std::vector<std::string_view> more = pieces_of(row.*side, cut);
      TORCH_CHECK(std::ssize(more) < kLongestCell, table.place_of(row.line), ": a cell has ",
                  more.size(), " tokens, but the limit is ", kLongestCell - 1);
      longest = std::max(longest, std::ssize(more));
      total += static_cast<double>(more.size());
      pieces.insert(more.begin(), more.end());
    }
  }

  Vocabulary vocabulary(Cut cut) const {
    std::vector<std::string> sorted(pieces.begin(), pieces.end());
    std::ranges::sort(sorted);
    return {cut, std::move(sorted)};
  }

  /// With their padding, in a batch on a CPU that has the longest cell.
  double tokens_in(std::int64_t batch, std::int64_t rows) const {
    const auto size = static_cast<double>(batch);
    return std::max(size / static_cast<double>(EncodedRows::batches_on_cpu(batch)) *
                        static_cast<double>(longest + 1),
                    size * (total / static_cast<double>(rows) + 1));
  }
};

void check_labels(const Vocabulary& labels, const Table& table) {
  constexpr std::int64_t kFew = 20;
  TORCH_CHECK(labels.size() >= 2, table.origin().source,
              " has only one label, so there is nothing to learn");
  TORCH_CHECK(labels.size() <= std::max(kFew, table.size() / 2), table.origin().source, " has ",
              labels.size(), " different labels in ", table.size(),
              " rows; choose the columns with --columns TEXT,LABEL");
}

/// A batch has so many tokens of inputs and of answers in the host's memory.
void check_fits(const RowModel& model, double input_tokens, double answer_tokens) {
  TransformerOptions stack = model.recipe.model;
  stack.vocab_size = model.inputs.size() + model.answers.size();
  stack.check();
  model.recipe.train.check();
  // A decoder is half as large again as an encoder, and only an answer's tokens have logits.
  const double decoders = model.answers.cut() == Cut::Whole ? 0 : 1.5;
  const auto embeddings =
      static_cast<double>((stack.vocab_size + model.answers.size()) * stack.width);
  stack.vocab_size = 0;
  const double activations =
      (input_tokens + decoders * answer_tokens) * stack.activations_per_token() +
      3 * answer_tokens * static_cast<double>(model.answers.size());
  // Weights, gradients, two moments and a copy to save.
  train::check_fits_in_memory(
      (5 * ((1 + decoders) * stack.parameter_count() + embeddings) + activations) * sizeof(float) +
          (1 + 2 * decoders) * stack.bytes_of_modules(),
      "this model is too large: training it", "; lower model.width, model.layers or train.batch");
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

RowPlan plan_for(const Recipe& recipe, const Table& table, at::Device device) {
  TORCH_CHECK(recipe.data.length == 0 && recipe.data.symbols == DataOptions().symbols,
              "data.length and data.symbols are not for a table, whose rows give the sizes");
  TORCH_CHECK(recipe.data.task == Task::Pairs || recipe.model.tied,
              "model.tied is not for labels, which have no embedding");
  const auto [input_cut, answer_cut] = cuts_for(recipe.data, table);
  SplitTable rows = split_by_input(table, recipe.data);
  Column inputs;
  Column answers;
  inputs.add(rows.training, &Row::input, input_cut);
  Vocabulary trained = inputs.vocabulary(input_cut);  // those held out would stay untrained
  inputs.add(rows.held_out, &Row::input, input_cut);
  answers.add(table, &Row::answer, answer_cut);
  RowPlan plan{{recipe, std::move(trained), answers.vocabulary(answer_cut)}, std::move(rows)};
  if (answer_cut == Cut::Whole) {
    check_labels(plan.model.answers, table);
  }
  if (std::int64_t& context = plan.model.recipe.model.context; context == 0) {
    const std::int64_t longest = std::max(inputs.longest, answers.longest);
    context = std::min(2 * (longest + 1), kLongestCell);  // with room for longer inputs later
  }
  const std::int64_t batch =
      device.is_cpu() ? recipe.train.batch : 0;  // a GPU reports its own lack
  check_fits(plan.model, inputs.tokens_in(batch, table.size()),
             answers.tokens_in(batch, table.size()));
  return plan;
}

Objective row_objective(RowPlan& plan, at::Device device, const std::filesystem::path& run,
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

  const std::string fingerprint = plan.rows.fingerprint();  // first, since it needs memory
  const auto training = std::make_shared<const EncodedRows>(model.encoded(plan.rows.training));
  const auto held_out = std::make_shared<const EncodedRows>(model.encoded(plan.rows.held_out));
  plan.mean_tokens = std::llround(training->mean_tokens());
  const auto held_out_lines = std::make_shared<std::string>();
  append_json_lines(plan.rows.held_out, *held_out_lines);
  Objective objective{.model = model.network,
                      .hidden_matrices = model.network->hidden_matrices(),
                      .identity = fields_in("model", model.recipe)};
  objective.identity.merge(fields_in("data", model.recipe));
  objective.identity[kTableKey] = fingerprint;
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
  objective.targets = [=](std::int64_t batch) {
    return training->targets_in(drawn[batch % options.accumulation]);
  };
  objective.evaluate = [=](bool whole) {
    return score(model, *held_out, whole ? INT64_MAX : options.eval_sequences,
                 {on_progress, group});
  };
  objective.on_resume = [=](const Identity& stored, Identity& /*own*/) {
    const std::filesystem::path file = run / kHeldOutFile;
    const bool is_same_table = stored.contains(kTableKey) && stored.at(kTableKey) == fingerprint;
    TORCH_CHECK(
        !is_same_table || !std::filesystem::exists(file) ||
            io::File(file, O_RDONLY).read_all(UINT32_MAX) == *held_out_lines,
        file.string(),
        " was edited after the run wrote it, and resuming would overwrite it; move it away first");
  };
  const bool is_private = plan.rows.held_out.origin().is_private;
  objective.export_model = [=](const std::filesystem::path& directory) {
    save_row_model(model, directory);
    if (directory == run) {
      io::write_atomically(run / kHeldOutFile, *held_out_lines,
                           is_private ? io::Readers::Owner : io::Readers::Usual);
      std::filesystem::remove(run / train::kBestFolder / kHeldOutFile);  // format 2 kept a copy
    }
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
