// A model's folder and its tokens, for `headwise.load`. The layers are built in Python.
#include <ATen/ops/tensor.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "experiments/prompts.h"
#include "formats/hugging_face/folder.h"
#include "ops/seeds.h"
#include "recipe/fields.h"

namespace headwise::python {
namespace {

using Texts = c10::Dict<std::string, std::string>;
using Weights = c10::Dict<std::string, at::Tensor>;

/// A model without its transformer. `is_answer` chooses the tokens that it writes.
class Description : public torch::CustomClassHolder {
 public:
  explicit Description(LanguageModel model) : model_(std::move(model)) {
    model_.transformer = nullptr;
  }

  /// As JSON: the recipe's `model` with its defaults filled in, and what comes from the data.
  std::string options() const {
    const TransformerOptions& options = model_.recipe.model;
    const io::Json recipe = recipe::to_json(model_.recipe);
    io::Json json = recipe["model"];
    json.update({{"task", recipe["data"]["task"]},
                 {"vocab_size", options.vocab_size},
                 {"logit_count", options.logit_count()},
                 {"kv_heads", options.key_value_heads()},
                 {"head_width", options.width_of_a_head()},
                 {"mlp_width", options.hidden_width()}});
    json["rotary_frequencies"] = options.rotary().frequencies();
    for (const char* not_needed : {"init_std", "embedding_std", "zero_init", "rotary_stretch",
                                   "rotary_context", "rotary_few_turns", "rotary_many_turns"}) {
      json.erase(not_needed);
    }
    return json.dump();
  }

  at::Tensor encode(const std::string& text, bool is_answer) const {
    std::vector tokens = is_answer ? model_.written().encode(text) : model_.encode_prompt(text);
    tokens.insert(tokens.begin(), is_answer && has_decoder() ? 1 : 0, 0);
    return at::tensor(tokens).unsqueeze(0);
  }

  std::string decode(const std::vector<std::int64_t>& tokens, bool is_answer) const {
    const TransformerOptions& options = model_.recipe.model;
    const std::int64_t count = is_answer ? options.logit_count() : options.vocab_size;
    for (const std::int64_t token : tokens) {
      TORCH_CHECK(token >= 0 && token < count, "the tokens are 0 to ", count - 1, ", but got ",
                  token);
    }
    Utf8Stream stream;
    const std::string text =
        stream.add((is_answer ? model_.written() : *model_.tokenizer).spelled(tokens));
    return text + stream.finish();
  }

  /// The tokens that stop the model's writing. Throws if it cannot write.
  std::vector<std::int64_t> end_tokens() const {
    experiments::check_can_write(model_);
    return has_decoder() ? std::vector<std::int64_t>{0} : model_.end_tokens;
  }

  std::tuple<std::string, std::int64_t> prepare_prompt(std::string prompt) const {
    const std::int64_t most = experiments::prepare_prompt(model_, prompt);
    return {prompt, most};
  }

  /// `edits` are fields of the recipe.
  void save(const std::string& path, const Weights& weights, const Texts& edits) const {
    const std::filesystem::path folder = path;
    for (const char* name : {formats::kConfigFile, formats::kWeightsFile}) {
      TORCH_CHECK(!exists(folder / name) || exists(folder / formats::kModelFile), path,
                  " holds a model that is not in headwise's format; choose another folder");
    }
    LanguageModel model = model_;
    for (const auto& edit : edits) {
      model.recipe.set(edit.key(), edit.value());
    }
    StateDict state;
    for (const auto& entry : weights) {
      TORCH_CHECK(entry.value().isfinite().all().item<bool>(), "cannot save the model: its ",
                  entry.key(), " is not finite");
      state[entry.key()] = entry.value();
    }
    const auto same_numbers = ops::restoring_generators(at::kCPU);
    model.transformer = Transformer(model.recipe.model, state);
    create_directories(folder);
    save_language_model(model, folder);
  }

  Texts files() const {
    Texts files;
    for (const auto& [name, content] : formats::description_of(model_)) {
      files.insert(name, content);
    }
    return files;
  }

 private:
  bool has_decoder() const { return model_.recipe.model.head == Head::Decoder; }

  LanguageModel model_;
};

c10::intrusive_ptr<Description> described_by(const Texts& given) {
  std::map<std::string, std::string> files;
  for (const auto& file : given) {
    files[file.key()] = file.value();
  }
  return c10::make_intrusive<Description>(formats::described_by_headwise("", files));
}

std::tuple<c10::intrusive_ptr<Description>, Weights> load_model(const std::string& folder) {
  const auto same_numbers = ops::restoring_generators(at::kCPU);  // a new `Linear` draws some
  const LanguageModel model = load_language_model(folder);
  Weights weights;
  for (const auto& [name, tensor] : model.transformer->state_dict()) {
    weights.insert(name, tensor);
  }
  return {c10::make_intrusive<Description>(model), weights};
}

at::Tensor probabilities(const at::Tensor& logits, double temperature, std::int64_t top_k,
                         double top_p) {
  return sampling_probabilities(logits, {temperature, top_k, top_p});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(headwise, library) {
  library.class_<Description>("Description")
      .def("options", &Description::options)
      .def("encode", &Description::encode)
      .def("decode", &Description::decode)
      .def("end_tokens", &Description::end_tokens)
      .def("prepare_prompt", &Description::prepare_prompt)
      .def("save", &Description::save)
      .def("files", &Description::files);
  library.def("_load_model", &load_model);
  library.def("_described_by", &described_by);
  library.def("_sampling_probabilities", &probabilities);
}

}  // namespace headwise::python
