#include "headwise/train/language_model.h"

#include <ATen/ATen.h>
#include <torch/utils.h>

#include "tasks/evaluation.h"
#include "tasks/model_files.h"
#include "tasks/recipe.h"
#include "train/memory.h"

namespace headwise {
namespace {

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
  train::check_fits_in_memory(
      floats * sizeof(float) + model.bytes_of_modules(),
      c10::str("this model is too large: training its ", model.parameter_count(), " parameters"),
      "; lower model.width, model.layers, model.context or train.batch");
}

}  // namespace

Evaluation tasks::score(Transformer transformer, const Dataset& data, std::int64_t wanted,
                        std::int64_t batch_size, const Scoring& scoring) {
  const std::int64_t count = std::min(wanted, data.held_out_sequences());
  const at::Device device = transformer->parameters().front().device();
  const at::Tensor totals = scoring.sum_over(
      count, data.held_out_sequences(), batch_size, device, [&](const at::Tensor& numbers) {
        const Batch batch = data.held_out(numbers);
        return totals_of(transformer(batch.inputs), batch.targets);
      });
  return {(totals[0] / totals[1]).item<double>(),
          data.has_answers() ? std::optional((totals[2] / count).item<double>()) : std::nullopt};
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
  return tasks::language_objective(model, data, {});
}

Objective tasks::language_objective(const LanguageModel& model,
                                    const std::shared_ptr<const Dataset>& data,
                                    const std::function<void(double)>& on_progress) {
  TORCH_CHECK(data && same_tokens(*data->tokenizer(), *model.tokenizer),
              "the data must have the model's tokens");
  const TrainOptions options = model.recipe.train;
  Objective objective{.model = model.transformer.ptr(),
                      .hidden_matrices = model.transformer->hidden_matrices(),
                      .identity = fields_in("model", model.recipe)};
  objective.identity.merge(fields_in("data", model.recipe));
  objective.identity[kTextKey] = data->fingerprint();
  if (const std::string files = files_fingerprint(*data); !files.empty()) {
    objective.identity[kFilesKey] = files;
  }
  struct State {
    std::shared_ptr<const Dataset> data;
    at::Tensor targets;  // in the last batch
  };
  const auto state =
      std::make_shared<State>(State{data, model.transformer->parameters()[0].new_ones({})});
  objective.on_resume = [=](const Identity& stored, Identity& own) {
    state->data = as_in_run(data, stored);
    if (state->data != data) {
      own.erase(kFilesKey);
    }
  };
  objective.shares_batches = true;
  const ProcessGroup group;
  objective.loss = [=, transformer = model.transformer](std::int64_t number) mutable {
    const Batch batch = state->data->draw(options.batch);
    state->targets = (batch.targets != Batch::kNoTarget).sum();
    return loss_of_share(group, number, batch.inputs, state->targets.clamp_min(1),
                         [&](const at::Tensor& own) {
                           return summed_loss(transformer(own), group.share_of(batch.targets));
                         });
  };
  objective.targets = [=](std::int64_t /*number*/) { return state->targets; };
  objective.evaluate = [=, transformer = model.transformer](bool whole) {
    return score(transformer, *state->data, whole ? INT64_MAX : options.eval_sequences,
                 options.batch, {on_progress, group});
  };
  objective.export_model = [model](const std::filesystem::path& directory) {
    save_language_model(model, directory);
  };
  if (dynamic_cast<const CharacterTokenizer*>(model.tokenizer.get()) == nullptr) {
    objective.exported_files = {kTokenizerFile};
  }
  return objective;
}

}  // namespace headwise
