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
      std::cout << model.tokenizer->decode(token.item<std::int64_t>());
    }
    std::cout << '\n';
  }
}

void print_sample(const LanguageModel& model) {
  constexpr std::int64_t kSampleTokens = 240;
  std::cout << "A sample:\n";
  model.continue_text("", kSampleTokens, {.temperature = 0.8},
                      [](const std::string& text) { return static_cast<bool>(std::cout << text); });
  std::cout << '\n';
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
  std::cout << "\nTrained " << last.step << " steps in " << fixed(last.seconds, 1) << " s.\n";
  if (const auto& evaluation = last.evaluation) {
    std::cout << "Held-out loss: " << fixed(evaluation->loss, 4) << '\n';
    if (evaluation->accuracy) {
      std::cout << "Held-out accuracy: " << fixed(100 * *evaluation->accuracy, 2) << "% of "
                << data.held_out_sequences() << " sequences exactly right\n";
    }
  }
  std::cout << '\n';
  print_movement(initial_matrices, attention_matrices(model.transformer));
  std::cout << '\n';
  data.has_answers() ? print_answers(model, data) : print_sample(model);
}

}  // namespace headwise::program
