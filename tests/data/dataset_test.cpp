#include "headwise/data/dataset.h"

#include <set>

#include "support/testing.h"

namespace headwise::test {
namespace {

/// One row as text, with '.' where there is no target.
std::string spelled(const Dataset& data, const at::Tensor& row) {
  std::string text;
  for (const at::Tensor& each : row.cpu().unbind()) {
    const auto token = each.item<std::int64_t>();
    text += token == Batch::kNoTarget ? "." : data.tokenizer->decode(token);
  }
  return text;
}

class Datasets : public OnDevice {
 protected:
  static Batch all_held_out(const Dataset& data) {
    return data.held_out(at::arange(data.held_out_sequences, device()));
  }
};
HEADWISE_ON_EVERY_DEVICE(Datasets);

TEST_P(Datasets, OfTextHoldOutItsEndAndScoreAllOfIt) {
  const ScratchFolder folder;
  const Corpus corpus = read_corpus({folder.write("t", "abcdefghijABCDEFGHIJ")});
  const auto data =
      text_dataset(corpus, {.data = {.held_out = 0.5}, .model = {.context = 4}}, device());
  EXPECT_EQ(spelled(*data, all_held_out(*data).targets.flatten()), "BCDEFGHIJ...");

  const Batch batch = data->draw(200, 0);
  std::set<std::string> drawn;
  for (std::int64_t i = 0; i < 200; ++i) {
    drawn.insert(spelled(*data, batch.inputs[i]) + spelled(*data, batch.targets[i]));
  }
  EXPECT_EQ(drawn, (std::set<std::string>{"abcdbcde", "bcdecdef", "cdefdefg", "defgefgh",
                                          "efghfghi", "fghighij"}));
  EXPECT_TRUE(
      refuses([&] { text_dataset(corpus, {.model = {.context = 18}}, device()); }, {"too short"}));
  EXPECT_TRUE(
      refuses([&] { text_dataset(corpus, {.model = {.causal = false}}, device()); }, {"causal"}));
}

TEST_P(Datasets, OfTasksHaveTheRightAnswers) {
  const auto first = [](Task task, bool causal = true) {
    const auto data = generated_dataset(
        {.data = {.task = task, .length = 5}, .model = {.causal = causal}}, device());
    const Batch batch = all_held_out(*data);
    return std::pair{spelled(*data, batch.inputs[0]), spelled(*data, batch.targets[0])};
  };
  const auto [seen, reversed] = first(Task::Reverse);
  std::string answer(seen.rend() - 5, seen.rend());
  EXPECT_EQ(reversed, "....." + answer);
  EXPECT_EQ(first(Task::Reverse, /*causal=*/false).first, seen.substr(0, 5) + ">____");
  std::sort(answer.begin(), answer.end());
  EXPECT_EQ(first(Task::Sort).second, "....." + answer);

  const auto [pairs, values] = first(Task::Recall);
  for (std::size_t i = 11; i < 20; i += 2) {
    EXPECT_EQ(values[i], pairs[pairs.find(pairs[i]) + 1]);
    EXPECT_EQ(values[i - 1], '.');
  }
}

TEST_P(Datasets, OfInductionRepeatSpansAtEveryDistance) {
  const auto data = generated_dataset({.data = {.task = Task::Induction, .length = 6}}, device());
  const Batch batch = data->held_out(at::arange(100, device()));
  std::set<std::size_t> starts;
  for (std::int64_t row = 0; row < 100; ++row) {
    const std::string seen = spelled(*data, batch.inputs[row]);
    const std::size_t start = *starts.insert(seen.find(seen[7])).first;
    ASSERT_EQ(std::set(seen.begin(), seen.end()).size(), 7);
    EXPECT_EQ(spelled(*data, batch.targets[row]),
              "......." + seen.substr(start + 1, 5 - start) + '.' + seen.substr(1, start - 1));
  }
  EXPECT_EQ(starts, std::set<std::size_t>({2, 3, 4, 5}));
}

TEST_P(Datasets, OfTasksNeverTrainOnAHeldOutPrompt) {
  const auto data = generated_dataset({.data = {.task = Task::Sort, .length = 3}}, device());
  const auto prompts = [](const Batch& batch) {
    const at::Tensor scored = batch.inputs.index({batch.targets.select(1, -1) >= 0}).cpu();
    return (scored.slice(1, 0, 3) * at::tensor({100, 10, 1})).sum(1);
  };
  const at::Tensor trained = prompts(data->draw(20000, 0));
  EXPECT_GT(trained.numel(), 18000);
  EXPECT_FALSE(at::isin(trained, prompts(all_held_out(*data))).any().item<bool>());
}

}  // namespace
}  // namespace headwise::test
