// Tasks that need no file. A sequence is a prompt, '>', and an answer:
//
//   reverse   cabd>dbac
//   sort      cabd>abcd
//   recall    c4a7b1>a7b1c4     the keys come again in another order; only digits are scored
//   induction cabd>bdca         the letters again, from some place on and then from the start; the
//                               first of each span cannot be known, and is not scored
#include "data/generated/tasks.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

namespace headwise {
namespace {

constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz";
constexpr std::string_view kDigits = "0123456789";
/// A hash sets one prompt in this many aside, and training scores none of those.
constexpr std::int64_t kHeldOutOneIn = 16;
constexpr std::int64_t kHeldOutSequences = 2048;
constexpr std::int64_t kDefaultLength = 8;

using data::prompt_length;

/// The tokens are the letters, then any digits, then '>' and the blank.
std::int64_t separator(const DataOptions& data) {
  return data.symbols + (data.task == Task::Recall ? std::ssize(kDigits) : 0);
}

bool has_distinct_letters(const DataOptions& data) {
  return data.task == Task::Recall || data.task == Task::Induction;
}

class GeneratedDataset : public Dataset {
 public:
  GeneratedDataset(const DataOptions& data, bool causal, at::Device device)
      : data_(data), causal_(causal) {
    tokenizer = std::make_shared<PieceTokenizer>(
        c10::str(kLetters.substr(0, data.symbols), data.task == Task::Recall ? kDigits : "", ">_"));
    identity = {{Dataset::kTextKey, "generated"}};
    sequence_length = 2 * prompt_length(data);
    // Fixed, and on the CPU, so that every seed and device is scored on the same sequences.
    const at::Generator fixed = at::make_generator<at::CPUGeneratorImpl>(0);
    hash_terms_ =
        at::randint(kHeldOutOneIn, {prompt_length(data) * tokenizer->size()}, fixed, at::kLong);
    const at::Tensor pool = sequences(2 * kHeldOutOneIn * kHeldOutSequences, at::kCPU, fixed);
    held_out_ = pool.index({is_held_out(pool)}).slice(0, 0, kHeldOutSequences).to(device);
    hash_terms_ = hash_terms_.to(device);
    held_out_sequences = held_out_.size(0);
    TORCH_CHECK(held_out_sequences > 0,
                "the task has too few prompts to hold any out; raise "
                "data.length or data.symbols");
  }

  Batch draw(std::int64_t count, std::int64_t /*index*/) const override {
    const at::Tensor drawn = sequences(count, held_out_.device(), std::nullopt);
    Batch batch = as_batch(drawn);
    batch.targets.masked_fill_(is_held_out(drawn).unsqueeze(1), Batch::kNoTarget);
    return batch;
  }

  Batch held_out(const at::Tensor& numbers) const override {
    return as_batch(held_out_.index_select(0, numbers));
  }

 private:
  /// [count, 2 * prompt length + 1]
  at::Tensor sequences(std::int64_t count, at::Device device,
                       const std::optional<at::Generator>& random) const {
    const std::int64_t n = data_.length;
    const at::TensorOptions integers = at::device(device).dtype(at::kLong);
    const at::Tensor middle = at::full({count, 1}, separator(data_), integers);
    if (!has_distinct_letters(data_)) {
      const at::Tensor prompt = at::randint(data_.symbols, {count, n}, random, integers);
      const at::Tensor answer =
          data_.task == Task::Reverse ? prompt.flip(1) : std::get<0>(prompt.sort(1));
      return at::cat({prompt, middle, answer}, 1);
    }
    const auto shuffled = [&](std::int64_t size) {
      return at::rand({count, size}, random, at::device(device)).argsort(std::int64_t{1});
    };
    const at::Tensor keys = shuffled(data_.symbols).slice(1, 0, n);
    if (data_.task == Task::Induction) {  // the last span has a second letter, to end on a target
      const at::Tensor start = at::randint(2, n, {count, 1}, random, integers);
      return at::cat({keys, middle, keys.gather(1, (at::arange(n, integers) + start) % n)}, 1);
    }
    const at::Tensor values =
        at::randint(data_.symbols, separator(data_), {count, n}, random, integers);
    const at::Tensor pairs = at::stack({keys, values}, 2);  // [count, n, 2]
    const at::Tensor asked = pairs.gather(1, shuffled(n).unsqueeze(2).expand_as(pairs));
    return at::cat({pairs.flatten(1), middle, asked.flatten(1)}, 1);
  }

  at::Tensor is_held_out(const at::Tensor& drawn) const {
    const std::int64_t n = prompt_length(data_);
    const at::Tensor rows = at::arange(n, drawn.options()) * tokenizer->size();
    return hash_terms_.take(rows + drawn.slice(1, 0, n)).sum(1) % kHeldOutOneIn == 0;
  }

  Batch as_batch(const at::Tensor& drawn) const {
    return data::task_batch(drawn, prompt_length(data_), data_, causal_);
  }

  DataOptions data_;
  bool causal_;
  at::Tensor hash_terms_;  // a number for each token at each place in the prompt
  at::Tensor held_out_;
};

}  // namespace

std::int64_t data::prompt_length(const DataOptions& data) {
  return (data.task == Task::Recall ? 2 : 1) * (data.length == 0 ? kDefaultLength : data.length);
}

Batch data::task_batch(const at::Tensor& sequences, std::int64_t prompt_length,
                       const DataOptions& data, bool causal) {
  at::Tensor is_answer = at::arange(sequences.size(1), sequences.options()) > prompt_length;
  if (data.task == Task::Recall) {
    is_answer = is_answer & (sequences >= data.symbols);
  }
  const std::int64_t blank = separator(data) + 1;
  if (data.task == Task::Induction) {  // a letter counts if the prompt has it after the same one
    const at::Tensor pairs = sequences.roll(1, 1) * (blank + 1) + sequences;
    const at::Tensor in_prompt = pairs.slice(1, 1, prompt_length);
    is_answer = is_answer & (pairs.unsqueeze(2) == in_prompt.unsqueeze(1)).any(2);
  }
  const at::Tensor seen = causal ? sequences : sequences.masked_fill(is_answer, blank);
  return {seen.slice(1, 0, -1), sequences.masked_fill(~is_answer, Batch::kNoTarget).slice(1, 1)};
}

std::shared_ptr<Dataset> generated_dataset(const Recipe& recipe, at::Device device) {
  constexpr std::int64_t kLongestTask = 512;
  DataOptions data = recipe.data;
  const TransformerOptions& model = recipe.model;
  TORCH_CHECK(data.is_generated(), "data.task is one whose data is read, not generated");
  data.check();
  data.length = data.length == 0 ? kDefaultLength : data.length;
  TORCH_CHECK(data.symbols >= 2 && data.symbols <= std::ssize(kLetters),
              "data.symbols must be from 2 to ", kLetters.size(), ", but is ", data.symbols);
  const std::int64_t shortest = data.task == Task::Induction ? 4 : 1;
  const std::int64_t longest = has_distinct_letters(data) ? data.symbols : kLongestTask;
  TORCH_CHECK(data.length >= shortest && data.length <= longest, "data.length must be from ",
              shortest, " to ", longest,
              has_distinct_letters(data) ? " (data.symbols, as the letters differ)" : "",
              ", but is ", data.length);
  TORCH_CHECK(2 * prompt_length(data) <= model.context, "data.length ", data.length,
              " needs a model.context of ", 2 * prompt_length(data), ", but that is ",
              model.context);
  return std::make_shared<GeneratedDataset>(data, model.causal, device);
}

}  // namespace headwise
