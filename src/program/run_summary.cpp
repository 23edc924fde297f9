#include "program/run_summary.h"

#include <ATen/ATen.h>

#include <iostream>

#include "nn/evaluation_mode.h"
#include "program/table.h"

namespace headwise::program {
namespace {

void print_movement(const std::vector<at::Tensor>& before, const std::vector<at::Tensor>& after) {
  std::vector<std::vector<std::string>> rows{{"", "norm at start", "norm now", "moved by"}};
  const std::array names{"W_Q", "W_K", "W_V", "W_O"};
  const auto norm = [](const at::Tensor& x) { return fixed(x.norm().item<double>(), 3); };
  for (std::size_t i = 0; i < names.size(); ++i) {
    rows.push_back({names[i], norm(before[i]), norm(after[i]), norm(after[i] - before[i])});
  }
  print_table(std::cout, rows);
}

void print_answers(const LanguageModel& model, const Dataset& data) {
  Transformer transformer = model.transformer;
  const nn::EvaluationMode evaluating(*transformer);
  const at::Device device = transformer->parameters().front().device();
  const Batch batch =
      data.held_out(at::arange(std::min<std::int64_t>(3, data.held_out_sequences()), device));
  const at::Tensor guesses = transformer(batch.inputs).argmax(-1);
  // The last input wraps round to the last place, which is always an answer.
  const at::Tensor following =
      at::where(batch.targets == Batch::kNoTarget, batch.inputs.roll(-1, 1), guesses);
  const at::Tensor lines = at::cat({batch.inputs.slice(1, 0, 1), following}, 1).cpu();
  std::cout << "Its answers to held-out prompts:\n";
  for (const at::Tensor& line : lines.unbind()) {
    std::cout << "  ";
    for (const at::Tensor& token : line.unbind()) {
      std::cout << for_terminal(model.tokenizer->decode(token.item<std::int64_t>()));
    }
    std::cout << '\n';
  }
}

void print_sample(const LanguageModel& model) {
  constexpr std::int64_t kSampleTokens = 240;
  std::cout << "A sample:\n";
  model.continue_text("", kSampleTokens, {.temperature = 0.8}, [](const std::string& text) {
    return static_cast<bool>(std::cout << for_terminal(text));
  });
  std::cout << '\n';
}

void print_scores(const StepReport& last, std::int64_t held_out, const char* unit) {
  std::cout << "\nTrained " << last.step << " steps in " << fixed(last.seconds, 1) << " s.\n";
  if (const auto& evaluation = last.evaluation) {
    std::cout << "Held-out loss: " << fixed(evaluation->loss, 4) << '\n';
    if (evaluation->accuracy) {
      std::cout << "Held-out accuracy: " << fixed(100 * *evaluation->accuracy, 2) << "% of "
                << held_out << ' ' << unit << " exactly right\n";
    }
  }
  std::cout << '\n';
}

std::string tokens_of(const tasks::Vocabulary& vocabulary) {
  constexpr std::array kNames{" characters", " words", " words", " labels"};
  return c10::str(vocabulary.pieces().size(),
                  kNames.at(static_cast<std::size_t>(vocabulary.cut())));
}

}  // namespace

std::vector<at::Tensor> attention_matrices(const Transformer& transformer) {
  std::vector<at::Tensor> matrices;
  for (const Projection projection :
       {Projection::Query, Projection::Key, Projection::Value, Projection::Output}) {
    std::vector<at::Tensor> layers(transformer->options.layers);
    for (std::int64_t layer = 0; layer < std::ssize(layers); ++layer) {
      layers[layer] = transformer->attention(layer).weight(projection).cpu().flatten();
    }
    matrices.push_back(at::cat(layers));
  }
  return matrices;
}

void print_run_summary(const LanguageModel& model, const Dataset& data, const StepReport& last,
                       const std::vector<at::Tensor>& initial_matrices) {
  print_scores(last, data.held_out_sequences(), "sequences");
  print_movement(initial_matrices, attention_matrices(model.transformer));
  std::cout << '\n';
  data.has_answers() ? print_answers(model, data) : print_sample(model);
}

void print_run_summary(const tasks::RowModel& model, const tasks::Table& held_out,
                       const StepReport& last) {
  constexpr std::int64_t kShown = 5;
  print_scores(last, held_out.size(), "rows");
  std::cout << "Its answers to held-out inputs:\n";
  const std::int64_t shown = std::min(kShown, held_out.size());
  for (std::int64_t i = 0; i < shown; ++i) {
    const tasks::Row row = held_out[i * held_out.size() / shown];
    if (Unseen unseen; model.inputs.encode(row.input, unseen).empty()) {
      continue;  // it has no answer to what it never saw
    }
    const std::string answer = tasks::answer_to(model, std::string(row.input), INT64_MAX).text;
    std::cout << "  " << printable(row.input) << " -> " << printable(answer)
              << (answer == row.answer ? "" : "  (the table has " + printable(row.answer) + ")")
              << '\n';
  }
}

std::string sizes_of(const tasks::RowPlan& plan) {
  std::int64_t parameters = 0;
  for (const at::Tensor& parameter : plan.model.network->parameters()) {
    parameters += parameter.numel();
  }
  return c10::str(parameters, " parameters, from ", tokens_of(plan.model.inputs), " to ",
                  tokens_of(plan.model.answers), "; ", plan.rows.held_out.size(),
                  " rows are held out");
}

}  // namespace headwise::program
