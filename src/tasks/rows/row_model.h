// A model of pairs or of labels, with its recipe and tokens: how it is trained, stored and asked.
#pragma once

#include <filesystem>

#include "headwise/model/sampling.h"
#include "headwise/train/recipe.h"
#include "headwise/train/trainer.h"
#include "tasks/batches.h"
#include "tasks/rows/row_network.h"

namespace headwise::tasks {

inline bool learns_rows(const Recipe& recipe) {
  return recipe.data.task == Task::Pairs || recipe.data.task == Task::Labels;
}

struct RowModel {
  Recipe recipe;  // with the context filled in
  Vocabulary inputs;
  Vocabulary answers;
  std::vector<std::string> columns;  // by heading or number, as they were chosen for training
  std::shared_ptr<RowNetwork> network;

  at::Device device() const { return network->parameters().front().device(); }
  EncodedRows encoded(const Table& table) const {
    return {table, inputs, answers, recipe.model.context, device()};
  }
};

/// A model without its network, and the rows to train it on and to hold out.
struct RowPlan {
  RowModel model;
  SplitTable rows;
  std::int64_t mean_tokens = 0;  // in a row; `row_objective` fills it in
};

/// Takes the tokens and the context from the table. Throws if the recipe does not suit it.
RowPlan plan_for(const Recipe& recipe, const Table& table, at::Device device);

/// Gives the plan's model its network, with weights drawn from the recipe's seed. Its
/// evaluations call `on_progress` with the share that is done. It exports the held-out rows to the
/// `run`'s own directory alone.
Objective row_objective(RowPlan& plan, at::Device device, const std::filesystem::path& run,
                        const std::function<void(double)>& on_progress = {});

/// The loss for each token or label, and the share of rows whose answer is exactly right. The
/// `wanted` rows are spread evenly over all.
Evaluation score(const RowModel& model, const EncodedRows& rows, std::int64_t wanted,
                 const Scoring& scoring);

struct Answer {
  std::string text;
  double probability = 1;  // of a label
  Unseen unseen;           // in the input
  std::vector<std::int64_t> input;
  std::vector<std::int64_t> tokens;
};

/// Writes up to `most_tokens` tokens through a cache, or chooses the likeliest label. Throws if
/// the model saw nothing of the input.
Answer answer_to(const RowModel& model, const std::string& input, std::int64_t most_tokens,
                 const SamplingOptions& sampling = {.temperature = 0});

/// The answer and its input as a batch of one row.
RowBatch batch_of(const RowModel& model, const Answer& answer);

/// Writes `model.json` and `model.safetensors`.
void save_row_model(const RowModel& model, const std::filesystem::path& directory);
bool holds_row_model(const std::filesystem::path& directory);
/// On the CPU and in evaluation mode. It has fused attention, whichever form was trained.
RowModel load_row_model(const std::filesystem::path& directory);

}  // namespace headwise::tasks
