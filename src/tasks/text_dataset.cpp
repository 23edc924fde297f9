#include <ATen/ATen.h>

#include "headwise/train/dataset.h"
#include "tasks/evaluation.h"
#include "tasks/recipe.h"

namespace headwise {
namespace {

class TextDataset : public Dataset {
 public:
  TextDataset(Corpus corpus, std::int64_t training_tokens, std::int64_t length, at::Device device)
      : corpus_(std::move(corpus)), split_(training_tokens), length_(length) {
    corpus_.tokens = corpus_.tokens.to(device);
  }

  std::shared_ptr<const Tokenizer> tokenizer() const override { return corpus_.tokenizer; }
  std::string fingerprint() const override { return corpus_.fingerprint; }
  std::int64_t sequence_length() const override { return length_; }
  bool has_answers() const override { return false; }

  Batch draw(std::int64_t sequences) const override {
    return windows_at(
        at::randint(split_ - length_, {sequences}, corpus_.tokens.options().dtype(at::kLong)));
  }

  /// Back to back, so that each held-out token but the first is a target once.
  std::int64_t held_out_sequences() const override {
    return (corpus_.tokens.numel() - split_ - 1 + length_ - 1) / length_;
  }
  Batch held_out(const at::Tensor& numbers) const override {
    return windows_at(split_ + numbers * length_);
  }

 private:
  Batch windows_at(const at::Tensor& starts) const {
    const std::int64_t last = corpus_.tokens.numel() - 1;
    const at::Tensor places = starts.unsqueeze(1) + at::arange(length_ + 1, starts.options());
    const at::Tensor tokens = corpus_.tokens.take(places.clamp_max(last)).to(at::kLong);
    return {tokens.slice(1, 0, -1),
            tokens.masked_fill(places > last, Batch::kNoTarget).slice(1, 1)};
  }

  Corpus corpus_;
  std::int64_t split_;
  std::int64_t length_;
};

}  // namespace

std::shared_ptr<Dataset> tasks::held_out_text(Corpus corpus, std::int64_t length,
                                              at::Device device) {
  const std::int64_t size = corpus.tokens.numel();
  TORCH_CHECK(size >= 2,
              "the text needs 2 tokens that the model knows, so that one can be "
              "predicted, but has ",
              size);
  return std::make_shared<TextDataset>(std::move(corpus), 0, std::min(length, size - 1), device);
}

std::shared_ptr<Dataset> text_dataset(Corpus corpus, const DataOptions& data,
                                      const TransformerOptions& model, at::Device device) {
  TORCH_CHECK(data.symbols == DataOptions().symbols,
              "data.symbols is for generated tasks, not a text");
  tasks::refuse_options_of_tables(data);
  TORCH_CHECK(model.causal,
              "a text needs model.causal: a bidirectional model would see the next token");
  TORCH_CHECK(data.held_out > 0 && data.held_out < 1, "data.held_out must be in (0, 1), but is ",
              data.held_out);
  const std::int64_t length = data.length == 0 ? model.context : data.length;
  TORCH_CHECK(length >= 1 && length <= model.context,
              "a sequence must have from 1 to model.context tokens, but data.length is ",
              data.length, " and model.context ", model.context);
  const std::int64_t size = corpus.tokens.numel();
  const auto split = static_cast<std::int64_t>(static_cast<double>(size) * (1 - data.held_out));
  TORCH_CHECK(split > length && size - split >= 2, "the text is too short: its ", size,
              " tokens give ", split, " to train on and ", size - split,
              " to hold out, but a length of ", length,
              " needs more than that to train on, and 2 to hold out");
  return std::make_shared<TextDataset>(std::move(corpus), split, length, device);
}

}  // namespace headwise
