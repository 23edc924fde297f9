#include <ATen/ATen.h>
#include <torch/utils.h>

#include "headwise/train/language_model.h"
#include "os/memory.h"

namespace headwise {
namespace {

void check_trainable(const Recipe& recipe, const Dataset& data, at::Device device) {
  const TransformerOptions& model = recipe.model;
  model.check();
  recipe.train.check();
  // Weights, gradients, two moments and a copy to save. A GPU reports its own lack of memory.
  const double weights = model.parameter_count() * (device.is_cpu() ? 5 : 4) * sizeof(float);
  const auto [inputs, targets] = data.tokens_in(device.is_cpu() ? recipe.train.batch : 0);
  os::check_fits_in_memory(
      weights + model.working_bytes(inputs, targets),
      c10::str("this model is too large: training its ", model.parameter_count(), " parameters"),
      "; lower model.width, model.layers, model.context or train.batch");
}

/// Whether `tokenizer` has all the tokens of `base`, and more.
bool adds_to(const Tokenizer& base, const Tokenizer& tokenizer) {
  return tokenizer.size() > base.size() &&
         std::ranges::all_of(std::views::iota(std::int64_t{0}, base.size()),
                             [&](std::int64_t i) { return base.decode(i) == tokenizer.decode(i); });
}

}  // namespace

Recipe recipe_for(Recipe recipe, const Dataset& data, at::Device device) {
  TransformerOptions& model = recipe.model;
  model.vocab_size = data.tokenizer->size();
  model.answer_vocab_size = data.answer_tokenizer ? data.answer_tokenizer->size() : 0;
  model.head = recipe.data.head();
  model.context = model.context == 0 ? data.context : model.context;
  check_trainable(recipe, data, device);
  return recipe;
}

LanguageModel new_language_model(const Recipe& recipe, const Dataset& data, at::Device device) {
  LanguageModel model{recipe_for(recipe, data, device), data.tokenizer, data.answer_tokenizer};
  model.columns = data.origin.columns;
  torch::manual_seed(recipe.train.seed);
  model.transformer = Transformer(model.recipe.model);
  model.transformer->to(device);
  return model;
}

LanguageModel model_to_fine_tune(LanguageModel base, const Recipe& recipe, const Dataset& data,
                                 at::Device device) {
  TransformerOptions options = base.recipe.model;
  TORCH_CHECK(options.head == recipe.data.head(), "the base model is not made for this data.task");
  options.dropout = recipe.model.dropout;
  options.attention = recipe.model.attention;
  StateDict state = base.transformer->state_dict();
  const auto add_tokens = [&](std::shared_ptr<const Tokenizer>& own,
                              const std::shared_ptr<const Tokenizer>& wanted, std::int64_t& size,
                              std::initializer_list<const char*> names) {
    if (!own || !wanted || !adds_to(*own, *wanted)) {
      return;
    }
    for (const char* name : names) {
      if (state.contains(name)) {
        const at::Tensor rows = state[name].narrow(0, 0, own->size());
        state[name] =
            at::cat({rows, rows.mean(0, true).repeat_interleave(wanted->size() - own->size(), 0)});
      }
    }
    own = wanted;
    size = wanted->size();
  };
  add_tokens(base.tokenizer, data.tokenizer, options.vocab_size,
             {"token_embedding", "head", "encoder.token_embedding"});
  add_tokens(base.answer_tokenizer, data.answer_tokenizer, options.answer_vocab_size,
             {"decoder.token_embedding", "decoder.head", "classifier.weight", "classifier.bias"});
  base.recipe = {recipe.description, recipe.data, options, recipe.train};
  base.columns = data.origin.columns;
  check_trainable(base.recipe, data, device);
  base.transformer = Transformer(options, state);
  base.transformer->to(device);
  return base;
}

}  // namespace headwise
