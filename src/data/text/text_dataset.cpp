#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include "headwise/data/dataset.h"

namespace headwise {
namespace {

/// The tokens count as if the starts of all files came first, and then their held-out ends.
class TextDataset : public Dataset {
 public:
  TextDataset(Corpus corpus, double held_out, std::int64_t length, at::Device device)
      : corpus_(std::move(corpus)), held_out_(held_out), length_(length) {
    corpus_.tokens = corpus_.tokens.to(device);
    tokenizer = corpus_.tokenizer;
    sequence_length = length;
    has_answers = false;
    hold_out_ends_of(corpus_.whole_files());
  }

  std::int64_t training_tokens() const { return split_; }

  Batch draw(std::int64_t sequences, std::int64_t /*index*/) const override {
    return windows_at(
        at::randint(split_ - length_, {sequences}, corpus_.tokens.options().dtype(at::kLong)));
  }
  Batch held_out(const at::Tensor& numbers) const override {
    return windows_at(split_ + numbers * length_);
  }
  /// A run that began with its files joined holds out one end.
  void follow(const std::map<std::string, std::string>& stored) override {
    if (stored.contains(Dataset::kTextKey) && !stored.contains(Dataset::kFilesKey)) {
      hold_out_ends_of({{"", corpus_.tokens.numel()}});
    }
  }

 private:
  void hold_out_ends_of(const std::vector<Corpus::File>& files) {
    const std::int64_t count = std::ssize(files);
    std::vector<std::int64_t> starts(2 * count);
    std::vector<std::int64_t> sizes(2 * count);
    split_ = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      starts[i] = i > 0 ? files[i - 1].end : 0;
      const std::int64_t size = files[i].end - starts[i];
      sizes[i] = static_cast<std::int64_t>(static_cast<double>(size) * (1 - held_out_));
      starts[count + i] = starts[i] + sizes[i];
      sizes[count + i] = size - sizes[i];
      split_ += sizes[i];
    }
    // Back to back, so that each held-out token but the first is a target once.
    held_out_sequences = (corpus_.tokens.numel() - split_ - 1 + length_ - 1) / length_;
    identity = {{Dataset::kTextKey, corpus_.fingerprint}};
    part_ends_.reset();
    if (count > 1) {
      const at::Device device = corpus_.tokens.device();
      part_ends_ = at::tensor(sizes).cumsum(0).to(device);
      part_shifts_ = (at::tensor(starts) + at::tensor(sizes)).to(device) - part_ends_;
      identity[Dataset::kFilesKey] = c10::str("the ends of ", count, " files with hash ",
                                              c10::sha1(c10::Join(",", sizes)).str().substr(0, 16));
    }
  }

  Batch windows_at(const at::Tensor& starts) const {
    const std::int64_t last = corpus_.tokens.numel() - 1;
    const at::Tensor places = starts.unsqueeze(1) + at::arange(length_ + 1, starts.options());
    at::Tensor in_corpus = places.clamp_max(last);
    if (part_ends_.defined()) {
      in_corpus += part_shifts_.take(at::bucketize(in_corpus, part_ends_, false, /*right=*/true));
    }
    const at::Tensor tokens = corpus_.tokens.take(in_corpus).to(at::kLong);
    return {tokens.slice(1, 0, -1),
            tokens.masked_fill(places > last, Batch::kNoTarget).slice(1, 1)};
  }

  Corpus corpus_;
  double held_out_;
  std::int64_t length_;
  std::int64_t split_ = 0;
  // With several files: where each start and end stops in that order, and how far it has moved.
  at::Tensor part_ends_;
  at::Tensor part_shifts_;
};

}  // namespace

std::shared_ptr<Dataset> held_out_text(Corpus corpus, std::int64_t length, at::Device device) {
  const std::int64_t size = corpus.tokens.numel();
  TORCH_CHECK(size >= 2,
              "the text needs 2 tokens that the model knows, so that one can be "
              "predicted, but has ",
              size);
  corpus.files.clear();
  return std::make_shared<TextDataset>(std::move(corpus), 1, std::min(length, size - 1), device);
}

std::shared_ptr<Dataset> text_dataset(Corpus corpus, const Recipe& recipe, at::Device device) {
  const auto& [description, data, model, train] = recipe;
  TORCH_CHECK(data.task == Task::Text, "the recipe's data.task does not learn from a text");
  data.check();
  TORCH_CHECK(model.causal,
              "a text needs model.causal: a bidirectional model would see the next token");
  const std::int64_t length = data.length == 0 ? model.context : data.length;
  TORCH_CHECK(length >= 1 && length <= model.context,
              "a sequence must have from 1 to model.context tokens, but data.length is ",
              data.length, " and model.context ", model.context);
  const std::int64_t size = corpus.tokens.numel();
  const auto text = std::make_shared<TextDataset>(std::move(corpus), data.held_out, length, device);
  const std::int64_t split = text->training_tokens();
  TORCH_CHECK(split > length && size - split >= 2, "the text is too short: its ", size,
              " tokens give ", split, " to train on and ", size - split,
              " to hold out, but a length of ", length,
              " needs more than that to train on, and 2 to hold out");
  return text;
}

}  // namespace headwise
