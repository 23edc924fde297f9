#include "headwise/train/language_model.h"

#include <ATen/ATen.h>
#include <torch/utils.h>

#include "tasks/evaluation.h"
#include "tasks/model_files.h"
#include "tasks/recipe.h"
#include "train/memory.h"

namespace headwise {
namespace {

/// The sum over all targets, and their number.
std::pair<at::Tensor, at::Tensor> summed_loss(const at::Tensor& logits, const Batch& batch) {
  return {at::cross_entropy_loss(logits.flatten(0, 1), batch.targets.flatten(), {},
                                 at::Reduction::Sum, Batch::kNoTarget),
          (batch.targets != Batch::kNoTarget).sum()};
}

bool same_tokens(const Tokenizer& a, const Tokenizer& b) {
  for (std::int64_t token = 0; token < std::max(a.size(), b.size()); ++token) {
    if (a.decode(token) != b.decode(token)) {
      return false;
    }
  }
  return true;
}

void check_trainable(const Recipe& recipe, const Dataset& data, at::Device device) {
  const TransformerOptions& model = recipe.model;
  model.check();
  recipe.train.check();
  // Weights, gradients, two moments and a copy to save. A GPU reports its own lack of memory.
  double floats = model.parameter_count() * (device.is_cpu() ? 5 : 4);
  if (device.is_cpu()) {
    floats += model.activations_per_token() *
              static_cast<double>(recipe.train.batch * data.sequence_length());
  }
  constexpr double kBytesOfModulesInALayer = 1e4;
  train::check_fits_in_memory(
      floats * sizeof(float) + kBytesOfModulesInALayer * static_cast<double>(model.layers),
      c10::str("this model is too large: training its ", model.parameter_count(), " parameters"),
      "; lower model.width, model.layers, model.context or train.batch");
}

}  // namespace

Evaluation tasks::score(Transformer transformer, const Dataset& data, std::int64_t wanted,
                        std::int64_t batch_size, const std::function<void(double)>& on_progress) {
  const std::int64_t count = std::min(wanted, data.held_out_sequences());
  const at::Device device = transformer->parameters().front().device();
  const at::Tensor numbers =
      (at::arange(count, device) * data.held_out_sequences()).floor_divide(count);
  at::Tensor totals = at::zeros({3}, at::device(device).dtype(at::kDouble));
  std::int64_t done = 0;
  for (const at::Tensor& part : numbers.split(batch_size)) {
    const Batch batch = data.held_out(part);
    const at::Tensor logits = transformer(batch.inputs);
    const auto [loss, targets] = summed_loss(logits, batch);
    const at::Tensor right =
        (logits.argmax(-1) == batch.targets) | (batch.targets == Batch::kNoTarget);
    totals[0] += loss;
    totals[1] += targets;
    totals[2] += right.all(1).sum();
    done += part.numel();
    if (on_progress) {
      on_progress(static_cast<double>(done) / static_cast<double>(count));
    }
  }
  return {(totals[0] / totals[1]).item<double>(),
          data.has_answers() ? std::optional((totals[2] / count).item<double>()) : std::nullopt};
}

std::function<Evaluation(bool whole)> tasks::evaluator(
    const LanguageModel& model, const std::shared_ptr<const Dataset>& data,
    const std::function<void(double)>& on_progress) {
  return [=, transformer = model.transformer, options = model.recipe.train](bool whole) {
    return score(transformer, *data, whole ? INT64_MAX : options.eval_sequences, options.batch,
                 on_progress);
  };
}

std::vector<std::int64_t> LanguageModel::encode_prompt(std::string_view prompt) const {
  std::vector<std::int64_t> tokens = tokenizer->encode(prompt);
  if (!tokens.empty()) {
    return tokens;
  }
  for (std::int64_t token = 0; !start_token && token < tokenizer->size(); ++token) {
    if (tokenizer->decode(token) == "\n") {
      return {token};
    }
  }
  return {start_token.value_or(0)};
}

void LanguageModel::continue_text(std::string_view prompt, std::int64_t tokens,
                                  const SamplingOptions& sampling,
                                  const std::function<bool(const std::string&)>& on_text) const {
  Utf8Stream stream;
  generate(transformer, encode_prompt(prompt), tokens, sampling, [&](std::int64_t token) {
    const bool ends = std::ranges::find(end_tokens, token) != end_tokens.end();
    return !ends && on_text(stream.add(tokenizer->decode(token)));
  });
  if (const std::string rest = stream.finish(); !rest.empty()) {
    on_text(rest);
  }
}

LanguageModel new_language_model(Recipe recipe, const Dataset& data, at::Device device) {
  recipe.model.vocab_size = data.tokenizer()->size();
  check_trainable(recipe, data, device);
  Transformer transformer(recipe.model);
  torch::manual_seed(recipe.train.seed);
  transformer->reset_parameters();
  transformer->to(device);
  return {std::move(recipe), data.tokenizer(), transformer};
}

LanguageModel model_to_fine_tune(LanguageModel base, Recipe recipe, const Dataset& data,
                                 at::Device device) {
  recipe = tasks::with_architecture(recipe, base.recipe.model);
  check_trainable(recipe, data, device);
  base.transformer = Transformer(recipe.model, base.transformer->state_dict());
  base.transformer->to(device);
  base.recipe = std::move(recipe);
  return base;
}

Objective language_objective(const LanguageModel& model,
                             const std::shared_ptr<const Dataset>& data) {
  TORCH_CHECK(data && same_tokens(*data->tokenizer(), *model.tokenizer),
              "the data must have the model's tokens");
  const TrainOptions options = model.recipe.train;
  Objective objective{.model = model.transformer.ptr(),
                      .hidden_matrices = model.transformer->hidden_matrices(),
                      .identity = tasks::fields_in("model", model.recipe)};
  objective.identity.merge(tasks::fields_in("data", model.recipe));
  objective.identity["the text"] = data->fingerprint();
  objective.loss = [=, transformer = model.transformer](std::int64_t /*batch*/) mutable {
    const Batch batch = data->draw(options.batch);
    const auto [loss, targets] = summed_loss(transformer(batch.inputs), batch);
    return loss / targets.clamp_min(1);
  };
  objective.evaluate = tasks::evaluator(model, data);
  objective.export_model = [model](const std::filesystem::path& directory) {
    save_language_model(model, directory);
  };
  if (dynamic_cast<const CharacterTokenizer*>(model.tokenizer.get()) == nullptr) {
    objective.exported_files = {tasks::kTokenizerFile};
  }
  return objective;
}

}  // namespace headwise
