#include "inspect/inspection.h"

#include <ATen/ATen.h>

#include "nn/evaluation_mode.h"
#include "tasks/task_batch.h"

namespace headwise::inspect {
namespace {

using page::kMostTokens;
using page::kMostWeights;

Batch text_example(const LanguageModel& model, const std::string& prompt) {
  const at::Tensor tokens = at::tensor(model.tokenizer->encode(prompt)).unsqueeze(0);
  TORCH_CHECK(tokens.numel() >= 2,
              "give a --prompt of at least two tokens, so that one can be predicted");
  return {tokens, at::constant_pad_nd(tokens.slice(1, 1), {0, 1}, Batch::kNoTarget)};
}

Batch task_example(const LanguageModel& model, std::string prompt) {
  const Recipe& recipe = model.recipe;
  if (prompt.empty()) {
    return generated_dataset(recipe.data, recipe.model, at::kCPU)
        ->held_out(at::zeros({1}, at::kLong));
  }
  if (prompt.ends_with('>') && recipe.model.causal) {
    model.continue_text(std::string(prompt), std::ssize(prompt) - 1, {.temperature = 0},
                        [&](const std::string& text) {
                          prompt += text;
                          return true;
                        });
  }
  const std::size_t separator = prompt.find('>');
  if (separator == std::string::npos || separator + 1 == prompt.size()) {
    return text_example(model, prompt);
  }
  return tasks::task_batch(text_example(model, prompt).inputs, static_cast<std::int64_t>(separator),
                           recipe.data, recipe.model.causal);
}

}  // namespace

void check_page_limits(const TransformerOptions& options, std::int64_t tokens, std::int64_t parts) {
  const auto by_weights =
      static_cast<std::int64_t>(std::sqrt(kMostWeights / (parts * options.layers * options.heads)));
  const std::int64_t most = std::min({options.context, kMostTokens, by_weights});
  TORCH_CHECK(tokens <= most, "the prompt has ", tokens,
              " tokens, but the limit for this model is ", most, " (its context is ",
              options.context, "; a page holds up to ", kMostTokens, " tokens and ", kMostWeights,
              " weights)");
}

page::Heads measured(
    const std::vector<at::Tensor>& weights, const std::function<double()>& loss,
    const OnProgress& on_progress,
    const std::function<MultiHeadAttentionBase&(std::int64_t layer)>& attention_of) {
  const std::int64_t heads = weights.front().size(1);
  page::Heads result{.weights = at::cat(weights).cpu(),
                     .loss = loss(),
                     .loss_changes = at::empty({std::ssize(weights), heads}, at::kDouble)};
  for (std::int64_t layer = 0; layer < std::ssize(weights); ++layer) {
    const at::Tensor own = attention_of(layer).head_gate();
    for (std::int64_t head = 0; head < heads; ++head) {
      attention_of(layer).set_head_gate((own.defined() ? own.cpu() : at::ones({heads})) *
                                        (at::arange(heads) != head));
      result.loss_changes[layer][head] = loss() - result.loss;
      on_progress(static_cast<double>(layer * heads + head + 1) /
                  static_cast<double>(result.loss_changes.numel()));
    }
    attention_of(layer).set_head_gate(own);
  }
  return result;
}

page::Heads inspect_prompt(const LanguageModel& model, const std::string& prompt,
                           const OnProgress& on_progress) {
  Transformer transformer = model.transformer;
  const TransformerOptions& options = transformer->options;
  const Batch batch = model.recipe.data.task == Task::Text ? text_example(model, prompt)
                                                           : task_example(model, prompt);
  check_page_limits(options, batch.inputs.numel(), /*parts=*/1);
  TORCH_CHECK((batch.targets != Batch::kNoTarget).any().item<bool>(),
              "the prompt has no answer to score");

  const nn::EvaluationMode evaluating(*transformer);
  const at::Device device = transformer->parameters().front().device();
  const at::Tensor inputs = batch.inputs.to(device);
  const auto loss = [&] {
    return at::cross_entropy_loss(transformer(inputs)[0], batch.targets[0].to(device))
        .item<double>();
  };
  page::Heads result =
      measured(transformer->attention_weights(inputs), loss, on_progress,
               [&](std::int64_t layer) -> auto& { return transformer->attention(layer); });
  for (const at::Tensor& token : batch.inputs[0].unbind()) {
    result.queries.push_back(model.tokenizer->decode(token.item<std::int64_t>()));
  }
  return result;
}

}  // namespace headwise::inspect
