#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include "tasks/evaluation.h"
#include "tasks/recipe.h"

namespace headwise {
namespace {

/// The tokens count as if the starts of all files came first, and then their held-out ends.
class TextDataset : public Dataset {
 public:
  TextDataset(Corpus corpus, double held_out, std::int64_t length, at::Device device)
      : corpus_(std::move(corpus)), held_out_(held_out), length_(length) {
    corpus_.tokens = corpus_.tokens.to(device);
    corpus_.files = corpus_.whole_files();
    const std::int64_t files = std::ssize(corpus_.files);
    std::vector<std::int64_t> starts(2 * files);
    std::vector<std::int64_t> sizes(2 * files);
    for (std::int64_t i = 0; i < files; ++i) {
      starts[i] = i > 0 ? corpus_.files[i - 1].end : 0;
      const std::int64_t size = corpus_.files[i].end - starts[i];
      sizes[i] = static_cast<std::int64_t>(static_cast<double>(size) * (1 - held_out));
      starts[files + i] = starts[i] + sizes[i];
      sizes[files + i] = size - sizes[i];
      split_ += sizes[i];
    }
    if (files > 1) {
      part_ends_ = at::tensor(sizes).cumsum(0).to(device);
      part_shifts_ = (at::tensor(starts) + at::tensor(sizes)).to(device) - part_ends_;
      files_fingerprint_ = c10::str("the ends of ", files, " files with hash ",
                                    c10::sha1(c10::Join(",", sizes)).str().substr(0, 16));
    }
  }

  std::int64_t training_tokens() const { return split_; }
  const std::string& files_fingerprint() const { return files_fingerprint_; }
  std::shared_ptr<const Dataset> as_one_file() const {
    return std::make_shared<TextDataset>(
        Corpus{corpus_.tokens, corpus_.tokenizer, corpus_.fingerprint}, held_out_, length_,
        corpus_.tokens.device());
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
  std::string files_fingerprint_;
};

}  // namespace

std::shared_ptr<Dataset> tasks::held_out_text(Corpus corpus, std::int64_t length,
                                              at::Device device) {
  const std::int64_t size = corpus.tokens.numel();
  TORCH_CHECK(size >= 2,
              "the text needs 2 tokens that the model knows, so that one can be "
              "predicted, but has ",
              size);
  corpus.files.clear();
  return std::make_shared<TextDataset>(std::move(corpus), 1, std::min(length, size - 1), device);
}

std::string tasks::files_fingerprint(const Dataset& data) {
  const auto* text = dynamic_cast<const TextDataset*>(&data);
  return text ? text->files_fingerprint() : "";
}

std::shared_ptr<const Dataset> tasks::as_in_run(const std::shared_ptr<const Dataset>& data,
                                                const Identity& run) {
  const bool joined_them =
      !run.empty() && !run.contains(kFilesKey) && !files_fingerprint(*data).empty();
  return joined_them ? dynamic_cast<const TextDataset&>(*data).as_one_file() : data;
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
  const auto text = std::make_shared<TextDataset>(std::move(corpus), data.held_out, length, device);
  const std::int64_t split = text->training_tokens();
  TORCH_CHECK(split > length && size - split >= 2, "the text is too short: its ", size,
              " tokens give ", split, " to train on and ", size - split,
              " to hold out, but a length of ", length,
              " needs more than that to train on, and 2 to hold out");
  return text;
}

}  // namespace headwise
