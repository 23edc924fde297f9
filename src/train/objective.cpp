// From a batch to its loss, for training and for scoring.
#include <ATen/ATen.h>

#include "headwise/train/language_model.h"
#include "model/head_scores.h"
#include "nn/evaluation_mode.h"
#include "ops/layers/tokens.h"
#include "recipe/fields.h"
#include "text/pieces.h"
#include "train/checkpoint.h"

namespace headwise {
namespace {

bool same_tokens(const Tokenizer& a, const Tokenizer& b) {
  return std::ranges::all_of(
      std::views::iota(std::int64_t{0}, std::max(a.size(), b.size())),
      [&](std::int64_t token) { return a.decode(token) == b.decode(token); });
}

at::Tensor summed_loss(const at::Tensor& logits, const Batch& batch) {
  return ops::summed_cross_entropy(logits, batch.targets, Batch::kNoTarget);
}

/// [B]. If each token is the likeliest after the right ones, greedy decoding writes just that
/// answer.
at::Tensor is_exactly_right(const at::Tensor& logits, const Batch& batch) {
  const at::Tensor right =
      ((logits.argmax(-1) == batch.targets) | (batch.targets == Batch::kNoTarget)).all(1);
  return batch.is_whole.defined() ? right & batch.is_whole : right;
}

/// The summed loss, the number of targets, and the number of rows that are exactly right.
at::Tensor totals_of(const at::Tensor& logits, const Batch& batch) {
  return at::stack({summed_loss(logits, batch).to(at::kDouble),
                    (batch.targets != Batch::kNoTarget).sum(at::kDouble),
                    is_exactly_right(logits, batch).sum(at::kDouble)});
}

/// Of the rows that have a target: how many are exactly right, and how many there are.
at::Tensor answers_in(const at::Tensor& logits, const Batch& batch) {
  const at::Tensor counts = (batch.targets != Batch::kNoTarget).any(1);
  return at::stack({counts & is_exactly_right(logits.detach(), batch), counts}).sum(1);
}

/// The highest score of any head, on some held-out sequences.
std::map<std::string, double> best_head_scores(const Transformer& transformer,
                                               const Dataset& data) {
  const at::Tensor rows =
      at::arange(std::min(model::kScoredSequences, data.held_out_sequences), transformer->device());
  const model::HeadScores scores = model::head_scores(transformer, data.held_out(rows).inputs);
  return {{"induction", scores.induction.max().item<double>()},
          {"previous_token", scores.previous_token.max().item<double>()}};
}

using Figure = std::function<at::Tensor(const at::Tensor& logits, const Batch&)>;

at::Tensor sum_over_parts(const Transformer& model, const Batch& batch, const Figure& figure) {
  at::Tensor sum;
  for (const Batch& part : batch.in_parts()) {
    const at::Tensor term = figure(model->forward(part.inputs, part.key_mask, part.answer), part);
    sum = sum.defined() ? sum + term : term;
  }
  return sum;
}

/// This rank's loss, such that the ranks' mean is that of the whole batch for each of its
/// `targets`. It adds its share to any `answers`.
at::Tensor loss_of_share(const Transformer& model, const Batch& batch, const at::Tensor& targets,
                         const at::Tensor& answers, const ProcessGroup& group,
                         std::int64_t number) {
  const Batch share = batch.each([&](const at::Tensor& x) { return group.share_of(x); });
  if (share.inputs.numel() == 0) {
    return at::zeros({}, targets.device());
  }
  const auto figure = [&](const at::Tensor& logits, const Batch& part) {
    if (answers.defined()) {
      answers.add_(answers_in(logits, part));
    }
    return summed_loss(logits, part);
  };
  const at::Tensor loss = group.with_own_seed(number, targets.device(),
                                              [&] { return sum_over_parts(model, share, figure); });
  return (group.count() > 1 ? loss * group.count() : loss) / targets.clamp_min(1);
}

/// A table's held-out rows go into the run's own folder, and not into that of its best model.
void export_with_rows(const LanguageModel& model, const Dataset& data,
                      const std::filesystem::path& folder) {
  save_language_model(model, folder);
  if (!data.held_out_rows.empty() && !std::filesystem::exists(folder / train::kBestRecord)) {
    io::write_atomically(folder / train::kHeldOutFile, data.held_out_rows,
                         data.origin.is_private ? io::Readers::Owner : io::Readers::Usual);
    std::filesystem::remove(folder / train::kBestFolder / train::kHeldOutFile);  // format 2 had one
  }
}

}  // namespace

Evaluation score(const LanguageModel& model, const Dataset& data, const ScoringOptions& options) {
  TORCH_CHECK(options.sequences > 0, "at least one sequence must be scored");
  constexpr std::int64_t kMostLogits = std::int64_t{1} << 26;  // in one batch
  const std::int64_t fit = kMostLogits / data.sequence_length / model.recipe.model.logit_count();
  const std::int64_t batch = std::max<std::int64_t>(std::min(fit, model.recipe.train.batch), 1);
  const nn::EvaluationMode evaluating(*model.transformer.ptr());
  const at::Device device = model.transformer->device();
  const std::int64_t count = std::min(options.sequences, data.held_out_sequences);
  const at::Tensor all = (at::arange(count, device) * data.held_out_sequences).floor_divide(count);
  const at::Tensor numbers = options.group ? options.group->share_of(all) : all;
  at::Tensor totals = at::zeros({3}, at::device(device).dtype(at::kDouble));
  for (std::int64_t done = 0; done < numbers.numel();) {
    const at::Tensor some = numbers.slice(0, done, done + batch);
    totals += sum_over_parts(model.transformer, data.held_out(some), totals_of);
    done += some.numel();
    if (options.on_progress) {
      options.on_progress(static_cast<double>(done) / static_cast<double>(numbers.numel()));
    }
  }
  totals = (options.group ? options.group->sum(totals) : totals).cpu();
  TORCH_CHECK(totals[1].item<double>() > 0, "no row has a label that the model knows");
  return {(totals[0] / totals[1]).item<double>(),
          data.has_answers ? std::optional((totals[2] / count).item<double>()) : std::nullopt};
}

Objective language_objective(const LanguageModel& model, const std::shared_ptr<Dataset>& data,
                             const OnProgress& on_scoring) {
  TORCH_CHECK(data && same_tokens(*data->tokenizer, *model.tokenizer) &&
                  same_tokens(*(data->answer_tokenizer ? data->answer_tokenizer : data->tokenizer),
                              model.written()),
              "the data must have the model's tokens");
  const TrainOptions options = model.recipe.train;
  const ProcessGroup group;
  const auto targets =  // in the last batch
      std::make_shared<at::Tensor>(at::ones({}, model.transformer->device()));
  const at::Tensor answers = data->has_answers ? targets->new_zeros({2}) : at::Tensor();
  Objective objective{.model = model.transformer.ptr(),
                      .shares_batches = true,
                      .hidden_matrices = model.transformer->hidden_matrices(),
                      .identity = recipe::fields_of(model.recipe, "model.")};
  objective.begin_step = [=](std::int64_t /*steps_done*/) {
    return data->begin_step(options.accumulation, options.batch);
  };
  objective.loss = [=](std::int64_t number) {
    const Batch batch = data->draw(options.batch, number % options.accumulation);
    *targets = (batch.targets != Batch::kNoTarget).sum();
    return loss_of_share(model.transformer, batch, *targets,
                         answers.defined() ? answers.zero_() : answers, group, number);
  };
  objective.targets = [=](std::int64_t /*number*/) { return *targets; };
  if (answers.defined()) {
    objective.answers = [=](std::int64_t /*number*/) { return at::Tensor(answers); };
  }
  objective.evaluate = [=](bool whole) {
    Evaluation evaluation =
        score(model, *data, {whole ? INT64_MAX : options.eval_sequences, on_scoring, group});
    if (model.recipe.data.task == Task::Induction) {
      evaluation.metrics = best_head_scores(model.transformer, *data);
    }
    return evaluation;
  };
  objective.identity.merge(recipe::fields_of(model.recipe, "data."));
  objective.identity.merge(Identity(data->identity));
  objective.on_resume = [=](const Identity& stored, Identity& own) {
    std::erase_if(own, [&](const auto& fact) { return data->identity.contains(fact.first); });
    data->follow(stored);
    own.merge(Identity(data->identity));
  };
  objective.export_model = [=](const std::filesystem::path& folder) {
    export_with_rows(model, *data, folder);
  };
  if (!data->held_out_rows.empty()) {
    objective.exported_files = {train::kHeldOutFile};
  } else if (text::as_pieces(*model.tokenizer) == nullptr) {
    objective.exported_files = {formats::kTokenizerFile};
  }
  return objective;
}

}  // namespace headwise
