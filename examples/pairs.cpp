// Trains a model from one column of a table to another, opens it again, and asks it.
#include <headwise/train/language_model.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) {
  const std::string folder = argc > 1 ? argv[1] : "runs/digits";
  headwise::Table table({.source = "digits"});  // or headwise::read_table
  for (int number = 100; number < 1000; ++number) {
    const std::string digits = std::to_string(number);
    table.add({digits, std::string(digits.rbegin(), digits.rend())});
  }

  const headwise::Recipe recipe{
      .data = {.task = headwise::Task::Pairs},
      .model = {.context = 8,
                .layers = 1,
                .width = 32,
                .causal = false,
                .init_std = 0.1,
                .embedding_std = 0.3},
      .train = {.steps = 200, .batch = 32, .learning_rate = 0.01, .warmup = 10}};
  const auto data = headwise::table_dataset(table, recipe, at::kCPU);
  const auto model = headwise::new_language_model(recipe, *data, at::kCPU);
  headwise::Trainer(headwise::language_objective(model, data), recipe.train, {.directory = folder})
      .run();
  const std::string answer = headwise::load_language_model(folder).answer("142");

  std::cout << "142 -> " << answer << '\n';
  return answer == "241" ? 0 : 1;
}
