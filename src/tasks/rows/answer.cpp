#include <ATen/ATen.h>
#include <torch/utils.h>

#include "model/draw_token.h"
#include "tasks/rows/row_model.h"
#include "tasks/unseen.h"
#include "text/unicode.h"

namespace headwise::tasks {

Answer answer_to(const RowModel& model, const std::string& input, std::int64_t most_tokens,
                 const SamplingOptions& sampling) {
  const torch::NoGradGuard no_grad;
  text::from_utf8(input, "the prompt");  // throws if it is not
  Answer answer;
  answer.input.push_back(Vocabulary::kBoundary);
  std::ranges::copy(model.inputs.encode(input, answer.unseen), std::back_inserter(answer.input));
  const std::int64_t context = model.recipe.model.context;
  check_some_is_seen(answer.input.size() > 1, answer.unseen);
  TORCH_CHECK(answer.input.size() > 1, "give the input with --prompt");
  TORCH_CHECK(std::ssize(answer.input) <= context, "the prompt has ", answer.input.size() - 1,
              " tokens, but the model has room for ", context - 1);
  const RowNetwork& network = *model.network;
  const RowBatch batch = batch_of(model, answer);
  if (!network.decoder) {
    const auto [probability, label] = network.forward(batch).flatten().softmax(0).max(0);
    answer.tokens = {label.item<std::int64_t>()};
    answer.probability = probability.item<double>();
  } else {
    const model::Memory memory = network.encode(batch);
    model::Decoder::Cache cache = network.decoder->make_cache(memory);
    std::mt19937_64 random(sampling.seed);
    std::int64_t last = Vocabulary::kBoundary;
    while (std::ssize(answer.tokens) < std::min(most_tokens, context - 1)) {
      const at::Tensor logits =
          network.decoder->next_logits(batch.inputs.new_full({1, 1}, last), memory, cache);
      last = model::draw_token(sampling_probabilities(logits[0], sampling), random);
      if (last == Vocabulary::kBoundary) {
        break;
      }
      answer.tokens.push_back(last);
    }
  }
  answer.text = model.answers.decode(answer.tokens);
  return answer;
}

RowBatch batch_of(const RowModel& model, const Answer& answer) {
  std::vector<std::int64_t> targets = answer.tokens;
  if (model.network->decoder) {
    targets.push_back(Vocabulary::kBoundary);
  }
  const auto as_row = [&](const std::vector<std::int64_t>& tokens) {
    return at::tensor(tokens).unsqueeze(0).to(model.device());
  };
  const at::Tensor inputs = as_row(answer.input);
  return {inputs, at::ones_like(inputs, at::kBool), as_row(targets)};
}

}  // namespace headwise::tasks
