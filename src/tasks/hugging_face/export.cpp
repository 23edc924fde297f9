// From headwise's transformer to the GPT-2 or Llama of `transformers`: the reverse of import.cpp.
#include <ATen/ops/cat.h>

#include <ranges>

#include "headwise/io/safetensors.h"
#include "io/files.h"
#include "nn/weights/parts.h"
#include "tasks/hugging_face/folder.h"
#include "tasks/hugging_face/import.h"
#include "tasks/hugging_face/tokenizer.h"
#include "tasks/recipe.h"
#include "text/bpe.h"
#include "train/checkpoint.h"

namespace headwise {
namespace {

using io::Json;

/// Throws unless each field of the recipe's model has one of the values that a family can follow.
void require_shape(const Recipe& recipe, const char* family,
                   const std::map<std::string, Json>& allowed) {
  const Json model = tasks::to_json(recipe).at("model");
  std::vector<std::string> faults;
  if (recipe.model.width_of_a_head() * recipe.model.heads != recipe.model.width) {
    faults.push_back(
        c10::str("model.head_width is ", recipe.model.head_width, ", not width / heads"));
  }
  for (const auto& [field, values] : allowed) {
    if (std::ranges::find(values, model.at(field)) == values.end()) {
      std::vector<std::string> words;
      std::ranges::transform(values, std::back_inserter(words), io::brief);
      faults.push_back(c10::str("model.", field, " is ", io::brief(model.at(field)), ", not ",
                                c10::Join(" or ", words)));
    }
  }
  TORCH_CHECK(faults.empty(),
              "only the shapes of GPT-2 and Llama can be exported. This model is "
              "nearest to ",
              family, ", but ", c10::Join("; ", faults));
}

Json gpt2_config(const TransformerOptions& model) {
  const std::map<Mlp, const char*> activations{
      {Mlp::Gelu, "gelu"}, {Mlp::GeluTanh, "gelu_new"}, {Mlp::SquaredRelu, "relu2"}};
  return {{"model_type", "gpt2"},
          {"architectures", {"GPT2LMHeadModel"}},
          {"n_positions", model.context},
          {"n_layer", model.layers},
          {"n_head", model.heads},
          {"n_embd", model.width},
          {"n_inner", model.hidden_width()},
          {"activation_function", activations.at(model.mlp)},
          {"layer_norm_epsilon", model.norm_epsilon},
          {"scale_attn_weights", model.scaled},
          {"attn_pdrop", model.dropout},
          {"embd_pdrop", model.dropout},
          {"resid_pdrop", model.dropout}};
}

StateDict gpt2_weights(const Recipe& recipe, StateDict ours) {
  const TransformerOptions& model = recipe.model;
  require_shape(recipe, "GPT-2",
                {{"positions", {"learned"}},
                 {"norm", {"layer"}},
                 {"mlp", {"gelu", "gelu-tanh", "squared-relu"}},
                 {"kv_heads", {0, model.heads}},
                 {"causal", {true}},
                 {"window", {0}},
                 {"qk_norm", {false}}});
  StateDict theirs{{"transformer.wte.weight", ours["token_embedding"]},
                   {"transformer.wpe.weight", ours["position_embedding"]}};
  // Its matrices are [in, out], and it always has biases.
  const auto add = [&](const std::string& name, const std::vector<std::string>& stacked) {
    std::vector<at::Tensor> weights;
    std::vector<at::Tensor> biases;
    for (const std::string& part : stacked) {
      weights.push_back(ours.at(part + ".weight"));
      const at::Tensor& bias = ours[part + ".bias"];
      biases.push_back(bias.defined() ? bias : weights.back().new_zeros(weights.back().size(0)));
    }
    theirs["transformer." + name + ".weight"] = at::cat(weights).t();
    theirs["transformer." + name + ".bias"] = at::cat(biases);
  };
  for (std::int64_t layer = 0; layer < model.layers; ++layer) {
    const std::string to = c10::str("h.", layer, ".");
    const std::string from = c10::str("blocks.", layer, ".");
    const std::string matrix = from + "attention.W_";
    add(to + "ln_1", {from + "attention_norm"});
    add(to + "attn.c_attn", {matrix + "q", matrix + "k", matrix + "v"});
    add(to + "attn.c_proj", {matrix + "o"});
    add(to + "ln_2", {from + "mlp_norm"});
    add(to + "mlp.c_fc", {from + "mlp_in"});
    add(to + "mlp.c_proj", {from + "mlp_out"});
  }
  add("ln_f", {"final_norm"});
  return theirs;
}

/// Reorders each head's rows of W_Q or W_K, which leaves every dot product as it is, so that
/// features that were rotated as adjacent pairs are rotated as halves.
at::Tensor in_split_halves(const at::Tensor& rows, std::int64_t head_width) {
  return rows.unflatten(0, {-1, head_width / 2, 2}).transpose(1, 2).flatten(0, 2);
}

Json llama_config(const TransformerOptions& model) {
  return {{"model_type", "llama"},
          {"architectures", {"LlamaForCausalLM"}},
          {"max_position_embeddings", model.context},
          {"num_hidden_layers", model.layers},
          {"num_attention_heads", model.heads},
          {"num_key_value_heads", model.key_value_heads()},
          {"hidden_size", model.width},
          {"intermediate_size", model.hidden_width()},
          {"rms_norm_eps", model.norm_epsilon},
          {"rope_theta", model.rotary_base},
          {"attention_bias", model.bias},
          {"mlp_bias", model.bias},
          {"attention_dropout", model.dropout}};
}

StateDict llama_weights(const Recipe& recipe, StateDict ours) {
  const TransformerOptions& model = recipe.model;
  require_shape(recipe, "Llama",
                {{"norm", {"rms"}},
                 {"mlp", {"swiglu"}},
                 {"scaled", {true}},
                 {"causal", {true}},
                 {"window", {0}},
                 {"qk_norm", {false}}});
  StateDict theirs{{"model.embed_tokens.weight", ours["token_embedding"]},
                   {"model.norm.weight", ours["final_norm.weight"]}};
  const bool adjacent = model.rotary_pairing == RotaryPairing::Adjacent;
  for (std::int64_t layer = 0; layer < model.layers; ++layer) {
    const std::string to = c10::str("model.layers.", layer, ".");
    const std::string from = c10::str("blocks.", layer, ".");
    theirs[to + "input_layernorm.weight"] = ours.at(from + "attention_norm.weight");
    theirs[to + "post_attention_layernorm.weight"] = ours.at(from + "mlp_norm.weight");
    for (const char* term : model.bias ? std::vector{".weight", ".bias"} : std::vector{".weight"}) {
      for (const char letter : {'q', 'k', 'v', 'o'}) {
        const at::Tensor& rows = ours.at(c10::str(from, "attention.W_", letter, term));
        theirs[c10::str(to, "self_attn.", letter, "_proj", term)] =
            adjacent && (letter == 'q' || letter == 'k')
                ? in_split_halves(rows, model.width_of_a_head())
                : rows;
      }
      const std::vector<at::Tensor> halves = ours.at(from + "mlp_in" + term).chunk(2);
      theirs[to + "mlp.gate_proj" + term] = halves[0];
      theirs[to + "mlp.up_proj" + term] = halves[1];
      theirs[to + "mlp.down_proj" + term] = ours.at(from + "mlp_out" + term);
    }
  }
  return theirs;
}

/// Null stands for none, which would otherwise be the family's default.
Json special_tokens(const LanguageModel& model) {
  const std::vector<std::int64_t>& ends = model.end_tokens;
  const Json end = ends.size() == 1 ? Json(ends[0]) : Json(ends);
  return {{"bos_token_id", model.start_token ? Json(*model.start_token) : Json()},
          {"eos_token_id", ends.empty() ? Json() : end}};
}

std::string tokenizer_json(const Tokenizer& tokenizer) {
  if (const auto* characters = dynamic_cast<const CharacterTokenizer*>(&tokenizer)) {
    return tasks::characters_as_tokenizer(*characters).dump(2);
  }
  const auto* bpe = dynamic_cast<const text::BpeTokenizer*>(&tokenizer);
  TORCH_CHECK(bpe != nullptr, "only headwise's own tokenizers can be exported");
  return bpe->json();
}

/// The generic class takes `tokenizer.json` as it is, where a family's own class would rebuild it.
Json tokenizer_config(const LanguageModel& model) {
  Json config{{"tokenizer_class", "PreTrainedTokenizerFast"},
              {"model_max_length", model.recipe.model.context},
              {"clean_up_tokenization_spaces", false}};
  const auto* bpe = dynamic_cast<const text::BpeTokenizer*>(model.tokenizer.get());
  const auto name = [&](const char* key, std::int64_t token) {
    if (bpe != nullptr && bpe->is_added(token)) {  // naming any other would change the tokenizer
      config[key] = bpe->decode(token);
    }
  };
  name("bos_token", model.start_token.value_or(-1));
  name("eos_token", model.end_tokens.empty() ? -1 : model.end_tokens[0]);
  return config;
}

Json family_config(const TransformerOptions& model) {
  Json config = model.positions == Positions::Rotary ? llama_config(model) : gpt2_config(model);
  config.update({{"vocab_size", model.vocab_size}, {"tie_word_embeddings", model.tied}});
  return config;
}

/// A base's own config changes only where the model has changed since it was opened.
Json config_of(const LanguageModel& model) {
  Json ours = family_config(model.transformer->options);
  Json config = tasks::base_json(model, tasks::kConfigFile);
  if (io::field(config, "model_type") != ours["model_type"]) {
    ours.update(special_tokens(model));
    return ours;
  }
  const Json as_opened = family_config(tasks::hugging_face_options(config, tasks::kConfigFile));
  for (const auto& field : ours.items()) {
    if (field.value() != as_opened[field.key()]) {
      config[field.key()] = field.value();
    }
  }
  for (const char* type : {"dtype", "torch_dtype"}) {  // or the trained weights would be rounded
    if (config.contains(type)) {
      config[type] = "float32";
    }
  }
  return config;
}

}  // namespace

void export_language_model(const LanguageModel& model, const std::filesystem::path& folder) {
  const TransformerOptions& options = model.transformer->options;
  const Recipe recipe{.model = options};
  const StateDict ours = model.transformer->state_dict();
  for (const auto& entry : ours) {
    TORCH_CHECK(!entry.first.ends_with(nn::kGateName),
                "neither GPT-2 nor Llama has a head gate, but this model has ", entry.first);
  }
  StateDict weights = options.positions == Positions::Rotary ? llama_weights(recipe, ours)
                                                             : gpt2_weights(recipe, ours);
  if (!options.tied) {
    weights["lm_head.weight"] = ours.at("head");
  }
  std::map<std::string, std::string> texts{
      {tasks::kGenerationFile, special_tokens(model).dump(2) + '\n'},
      {tasks::kTokenizerFile, tokenizer_json(*model.tokenizer) + '\n'},
      {tasks::kTokenizerConfigFile, tokenizer_config(model).dump(2) + '\n'}};
  for (const auto& [name, text] : model.base_files) {
    TORCH_CHECK(tasks::is_base_file(name), "the model is damaged: its base_files have ",
                io::brief(name));
    texts[name] = text;
  }
  texts[tasks::kConfigFile] = config_of(model).dump(2) + '\n';

  std::error_code error;
  std::filesystem::create_directories(folder, error);
  TORCH_CHECK(!error, "cannot make the folder ", folder.string(), ": ", error.message());
  std::vector<std::string> in_the_way{train::kWeightsFile, train::kModelFile};
  std::ranges::copy(std::views::keys(texts), std::back_inserter(in_the_way));
  for (const std::string& name : in_the_way) {
    TORCH_CHECK(!std::filesystem::exists(folder / name), folder.string(), " already has a ", name,
                "; choose another folder");
  }
  save_safetensors(folder / train::kWeightsFile, weights, {{"format", "pt"}});
  for (const auto& [name, text] : texts) {
    std::filesystem::create_directory((folder / name).parent_path());
    io::write_atomically(folder / name, text);
  }
}

}  // namespace headwise
