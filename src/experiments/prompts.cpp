#include "experiments/prompts.h"

#include <ATen/ATen.h>

#include <iomanip>

#include "data/generated/tasks.h"
#include "experiments/stored_run.h"
#include "formats/hugging_face/folder.h"
#include "nn/evaluation_mode.h"
#include "text/pieces.h"
#include "text/unicode.h"

namespace headwise::experiments {
namespace {

at::Tensor as_row(const std::vector<std::int64_t>& tokens) {
  return at::tensor(tokens).unsqueeze(0);
}

std::vector<std::int64_t> tokens_in(const at::Tensor& row) {
  const at::Tensor all = row.cpu().contiguous();
  return {all.const_data_ptr<std::int64_t>(), all.const_data_ptr<std::int64_t>() + all.numel()};
}

std::string seen_part_of(const std::string& prompt, const Tokenizer& tokenizer) {
  Unseen unseen;
  const std::vector<std::int64_t> tokens = tokenizer.encode(prompt, &unseen);
  if (unseen.empty()) {
    return prompt;
  }
  text::check_some_is_seen(!tokens.empty(), unseen);
  TORCH_WARN("left out, since the model never saw them: ", text::list_of(unseen));
  return tokenizer.spelled(tokens);
}

Batch held_out_question(const LanguageModel& model) {
  return generated_dataset(model.recipe, at::kCPU)->held_out(at::zeros({1}, at::kLong));
}

/// A task's sequence is a question, '>', and an answer of the same length. Returns what is left.
std::int64_t complete_question(const LanguageModel& model, std::string& prompt) {
  const std::int64_t trained = data::prompt_length(model.recipe.data);
  if (prompt.empty()) {
    prompt =
        model.tokenizer->spelled(tokens_in(held_out_question(model).inputs.slice(1, 0, trained)));
  }
  prompt += prompt.find('>') == std::string::npos ? ">" : "";
  const auto asked = static_cast<std::int64_t>(prompt.find('>'));
  if (asked != trained) {
    TORCH_WARN("the model learned only questions of ", trained, " characters, and this has ",
               asked);
  }
  return std::max<std::int64_t>(2 * asked + 1 - std::ssize(prompt), 0);
}

/// The end of the prompt that the model sees. It says so if that is not all.
std::string prompt_in_context(const LanguageModel& model, const std::string& prompt) {
  const std::vector<std::int64_t> tokens = model.encode_prompt(prompt);
  const std::int64_t context = model.recipe.model.context;
  if (std::ssize(tokens) <= context) {
    return prompt;
  }
  TORCH_WARN("the prompt has ", tokens.size(), " tokens, but the model's context is ", context,
             ", so it saw only the last ", context, ", which are shown");
  return text::valid_utf8(model.tokenizer->spelled(std::span(tokens).last(context)));
}

std::string label_with_probability(const LanguageModel& model, const std::string& prompt) {
  const nn::EvaluationMode evaluating(*model.transformer.ptr());
  const at::Tensor tokens = as_row(model.encode_prompt(prompt)).to(model.transformer->device());
  const auto [chance, label] = model.transformer->forward(tokens, {}).flatten().softmax(0).max(0);
  return c10::str(model.written().decode(label.item<std::int64_t>()), '\t', std::fixed,
                  std::setprecision(4), chance.item<double>());
}

/// The first held-out input of which the model saw anything, if its run is at hand.
std::string held_out_input(const LanguageModel& model, const std::filesystem::path& folder) {
  if (const auto file = run_of(folder) / train::kHeldOutFile; std::filesystem::exists(file)) {
    const Table held_out = read_table(file, Task::Pairs);
    for (const Table::Row row : held_out.rows()) {
      if (Unseen unseen; !model.tokenizer->encode(row.input, &unseen).empty()) {
        return std::string(row.input);
      }
    }
  }
  return "";
}

Batch with_own_answer(const LanguageModel& model, const std::string& input, const Say& say) {
  const std::vector<std::int64_t> inputs = model.encode_prompt(input);
  std::vector<std::int64_t> answer;
  generate(model.transformer, inputs, INT64_MAX, {.temperature = 0},
           [&](std::int64_t token) { return !model.ends_with(answer.emplace_back(token)); });
  say("Its answer is " + model.written().spelled(answer));
  const Batch batch{as_row(inputs), as_row(answer)};
  return model.recipe.model.head == Head::Decoder ? batch.for_a_decoder() : batch;
}

/// An input, and then the model's answer beside any other that the table has.
std::string answer_to_row(const LanguageModel& model, const Batch& row) {
  const std::string input =
      model.tokenizer->spelled(tokens_in(row.inputs.cpu().index({row.key_mask.cpu()})));
  if (input.empty()) {
    return "nothing of this input was seen in training";
  }
  const std::string answer = model.answer(input, INT64_MAX);
  const std::string right = model.written().spelled(tokens_in(row.targets));
  return input + " -> " + answer + (answer == right ? "" : "  (the table has " + right + ")");
}

/// A task's sequence, with the model's guess at each target.
std::string guesses_in_row(const LanguageModel& model, const Batch& row) {
  const nn::EvaluationMode evaluating(*model.transformer.ptr());
  const at::Tensor guesses = model.transformer->forward(row.inputs, {}).argmax(-1);
  // The last input wraps round to the last place, which is always an answer.
  const at::Tensor following =
      at::where(row.targets == Batch::kNoTarget, row.inputs.roll(-1, 1), guesses);
  return model.tokenizer->spelled(tokens_in(at::cat({row.inputs.slice(1, 0, 1), following}, 1)));
}

}  // namespace

void check_can_write(const LanguageModel& model) {
  TORCH_CHECK(model.recipe.model.causal || model.recipe.data.is_table(),
              "the model is bidirectional, so it cannot continue a text");
  formats::check_generation_config(model);
}

std::int64_t prepare_prompt(const LanguageModel& model, std::string& prompt) {
  prompt = seen_part_of(prompt, *model.tokenizer);
  return model.recipe.data.is_generated() ? complete_question(model, prompt) : INT64_MAX;
}

void write_sample(const LanguageModel& model, SampleRequest request,
                  const std::function<bool(const std::string&)>& on_text) {
  auto& [prompt, tokens, stop, sampling, asks_to_sample, beams] = request;
  const DataOptions& data = model.recipe.data;
  check_can_write(model);
  const std::int64_t most = prepare_prompt(model, prompt);
  if (data.task == Task::Labels) {
    TORCH_CHECK(!asks_to_sample && !tokens && stop.empty() && beams == 0,
                "the model gives one label, so it takes no flag for sampling or stopping");
    on_text(label_with_probability(model, prompt));
    return;
  }
  if (data.task != Task::Text) {
    tokens = std::min(tokens.value_or(most), most);
    sampling.temperature = asks_to_sample ? sampling.temperature : 0;
  }
  on_text(data.is_table() ? "" : prompt_in_context(model, prompt));
  std::string waiting;  // not yet passed on, since it may be the start of the stop text
  const auto up_to_the_stop = [&](const std::string& text) {
    waiting += text;
    const std::size_t found = request.stop.empty() ? std::string::npos : waiting.find(request.stop);
    std::size_t ready = 0;
    while (ready != found &&
           (found != std::string::npos || !request.stop.starts_with(waiting.substr(ready)))) {
      ++ready;
    }
    const bool goes_on = on_text(waiting.substr(0, ready)) && ready != found;
    waiting.erase(0, goes_on ? ready : std::string::npos);
    return goes_on;
  };
  beams > 0 ? model.search_text(prompt, tokens.value_or(200), beams, up_to_the_stop)
            : model.continue_text(prompt, tokens.value_or(200), sampling, up_to_the_stop);
  on_text(waiting);
}

Batch example_for(const LanguageModel& model, const std::string& prompt,
                  const std::filesystem::path& folder, const Say& say) {
  const Recipe& recipe = model.recipe;
  std::string text = seen_part_of(
      prompt.empty() && recipe.data.is_table() ? held_out_input(model, folder) : prompt,
      *model.tokenizer);
  if (recipe.data.is_table()) {
    return with_own_answer(model, text, say);
  }
  const bool is_task = recipe.data.is_generated();
  if (is_task && text.empty()) {
    return held_out_question(model);
  }
  if (is_task && text.ends_with('>') && recipe.model.causal) {
    text += model.answer(text, std::ssize(text) - 1);
  }
  const at::Tensor probe = prompt.empty() ? probe_tokens(model) : at::Tensor();
  const at::Tensor tokens =
      probe.defined() ? probe.slice(0, 0, 1) : as_row(model.tokenizer->encode(text));
  TORCH_CHECK(tokens.numel() >= 2,
              "give a --prompt of at least two tokens, so that one can be predicted");
  if (const std::size_t asked = text.find('>'); is_task && asked < text.size() - 1) {
    return data::task_batch(tokens, static_cast<std::int64_t>(asked), recipe.data,
                            recipe.model.causal);
  }
  return {tokens, at::constant_pad_nd(tokens.slice(1, 1), {0, 1}, Batch::kNoTarget)};
}

std::string examples_of(const LanguageModel& model, const Dataset& data) {
  constexpr std::int64_t kSampleTokens = 240;
  constexpr std::int64_t kMostRows = 5;
  if (!data.has_answers) {
    return "A sample:\n" + model.answer("", kSampleTokens, {.temperature = 0.8}) + '\n';
  }
  std::string lines = "Its answers to held-out inputs:\n";
  const std::int64_t shown = std::min(kMostRows, data.held_out_sequences);
  for (std::int64_t i = 0; i < shown; ++i) {
    const at::Tensor number = at::tensor({i * data.held_out_sequences / shown});
    const Batch row = data.held_out(number.to(model.transformer->device()));
    lines += "  " + (model.answer_tokenizer ? answer_to_row : guesses_in_row)(model, row) + '\n';
  }
  return lines;
}

}  // namespace headwise::experiments
