// The families of `transformers` that headwise's transformer can be. One row serves both ways.
#include <ATen/ops/cat.h>

#include "formats/hugging_face/folder.h"
#include "recipe/fields.h"

namespace headwise::formats {
namespace {

using io::Json;
using Names = std::vector<std::string>;

struct Family {
  /// A field of the recipe's model. The first key is written, and the last that is given is read.
  struct Setting {
    const char* field;
    Names keys;
    Json fallback;
  };
  /// Both lists, stacked, are one tensor. '#' stands for a layer, and '*' for "weight" or "bias".
  struct Weights {
    Names theirs;
    Names ours;
  };

  const char* model_type;
  const char* name;
  const char* architecture;
  std::string prefix;  // of all its weights but the head
  bool is_transposed;  // its layers' matrices are [in, out]
  bool always_has_biases;
  Json shape;     // the values that fields may have; without a setting, the first
  Json required;  // of its config, for keys that are given
  Names unread;   // keys that other families act on
  Names dropouts;
  std::vector<Setting> settings;
  std::vector<Weights> weights;
};

/// `family`, with what Llama shares with those that came from it.
Family like_llama(Family family) {
  family.prefix = "model.";
  family.shape.update(R"({"positions": ["rotary"], "rotary_pairing": ["split-halves", "adjacent"],
                          "norm": ["rms"], "mlp": ["swiglu"], "scaled": [true]})"_json);
  family.required["hidden_act"] = "silu";
  family.dropouts = {"attention_dropout"};
  family.settings.insert(family.settings.end(), {{"layers", {"num_hidden_layers"}, 32},
                                                 {"heads", {"num_attention_heads"}, 32},
                                                 {"kv_heads", {"num_key_value_heads"}, 0},
                                                 {"width", {"hidden_size"}, 4096},
                                                 {"norm_epsilon", {"rms_norm_eps"}, 1e-6},
                                                 {"rotary_base", {"rope_theta"}, 1e4},
                                                 {"tied", {"tie_word_embeddings"}, false}});
  family.weights = {{{"embed_tokens.weight"}, {"token_embedding"}},
                    {{"layers.#.input_layernorm.*"}, {"attention_norm.*"}},
                    {{"layers.#.self_attn.q_proj.*"}, {"attention.W_q.*"}},
                    {{"layers.#.self_attn.k_proj.*"}, {"attention.W_k.*"}},
                    {{"layers.#.self_attn.v_proj.*"}, {"attention.W_v.*"}},
                    {{"layers.#.self_attn.o_proj.*"}, {"attention.W_o.*"}},
                    {{"layers.#.self_attn.q_norm.weight"}, {"attention.q_gain"}},
                    {{"layers.#.self_attn.k_norm.weight"}, {"attention.k_gain"}},
                    {{"layers.#.post_attention_layernorm.*"}, {"mlp_norm.*"}},
                    {{"layers.#.mlp.gate_proj.*", "layers.#.mlp.up_proj.*"}, {"mlp_in.*"}},
                    {{"layers.#.mlp.down_proj.*"}, {"mlp_out.*"}},
                    {{"norm.*"}, {"final_norm.*"}}};
  return family;
}

const std::array<Family, 4> kFamilies{
    {{.model_type = "gpt2",
      .name = "GPT-2",
      .architecture = "GPT2LMHeadModel",
      .prefix = "transformer.",
      .is_transposed = true,
      .always_has_biases = true,
      .shape = R"({"positions": ["learned"], "norm": ["layer"], "kv_heads": [0], "head_width": [0],
                   "mlp": ["gelu", "gelu-tanh", "relu", "squared-relu"],
                   "bias": [true, false]})"_json,
      .required = {{"scale_attn_by_inverse_layer_idx", false}, {"add_cross_attention", false}},
      .dropouts = {"attn_pdrop", "embd_pdrop", "resid_pdrop"},
      .settings = {{"vocab_size", {"vocab_size"}, 50257},
                   {"context", {"n_positions", "max_position_embeddings"}, 1024},
                   {"layers", {"n_layer", "num_hidden_layers"}, 12},
                   {"heads", {"n_head", "num_attention_heads"}, 12},
                   {"width", {"n_embd", "hidden_size"}, 768},
                   {"mlp_width", {"n_inner"}, 0},
                   {"mlp", {"activation_function"}, "gelu_new"},
                   {"norm_epsilon", {"layer_norm_epsilon"}, 1e-5},
                   {"scaled", {"scale_attn_weights"}, true},
                   {"tied", {"tie_word_embeddings"}, true}},
      .weights = {{{"wte.weight"}, {"token_embedding"}},
                  {{"wpe.weight"}, {"position_embedding"}},
                  {{"h.#.ln_1.*"}, {"attention_norm.*"}},
                  {{"h.#.attn.c_attn.*"},
                   {"attention.W_q.*", "attention.W_k.*", "attention.W_v.*"}},
                  {{"h.#.attn.c_proj.*"}, {"attention.W_o.*"}},
                  {{"h.#.ln_2.*"}, {"mlp_norm.*"}},
                  {{"h.#.mlp.c_fc.*"}, {"mlp_in.*"}},
                  {{"h.#.mlp.c_proj.*"}, {"mlp_out.*"}},
                  {{"ln_f.*"}, {"final_norm.*"}}}},
     like_llama({.model_type = "llama",
                 .name = "Llama",
                 .architecture = "LlamaForCausalLM",
                 .settings = {{"vocab_size", {"vocab_size"}, 32000},
                              {"context", {"max_position_embeddings"}, 2048},
                              {"mlp_width", {"intermediate_size"}, 11008},
                              {"head_width", {"head_dim"}, 0},
                              {"bias", {"attention_bias"}, false},
                              {"bias", {"mlp_bias"}, false}}}),
     like_llama({.model_type = "qwen2",
                 .name = "Qwen2",
                 .architecture = "Qwen2ForCausalLM",
                 .shape = R"({"bias": [false], "qkv_bias": [true]})"_json,
                 .required = {{"use_sliding_window", false}},
                 .unread = {"sliding_window"},
                 .settings = {{"vocab_size", {"vocab_size"}, 151936},
                              {"context", {"max_position_embeddings"}, 32768},
                              {"mlp_width", {"intermediate_size"}, 22016},
                              {"head_width", {"head_dim"}, 0}}}),
     like_llama({.model_type = "qwen3",
                 .name = "Qwen3",
                 .architecture = "Qwen3ForCausalLM",
                 .shape = R"({"bias": [false], "qk_norm": [true], "qk_gain": [true],
                              "norm_epsilon": [1e-6]})"_json,
                 .required = {{"use_sliding_window", false},
                              {"attention_bias", false},
                              {"rms_norm_eps", 1e-6}},
                 .unread = {"sliding_window"},
                 .settings = {{"vocab_size", {"vocab_size"}, 151936},
                              {"context", {"max_position_embeddings"}, 32768},
                              {"mlp_width", {"intermediate_size"}, 22016},
                              {"head_width", {"head_dim"}, 128}}})}};

/// The fields of Llama 3's scaled rotary positions, and their keys.
constexpr std::array<std::array<const char*, 2>, 4> kStretchKeys{
    {{"rotary_stretch", "factor"},
     {"rotary_context", "original_max_position_embeddings"},
     {"rotary_few_turns", "low_freq_factor"},
     {"rotary_many_turns", "high_freq_factor"}}};

/// Their names for activations, and ours. The first that fits is written.
const std::map<Json, Json> kActivations{{"gelu", "gelu"},
                                        {"gelu_new", "gelu-tanh"},
                                        {"gelu_pytorch_tanh", "gelu-tanh"},
                                        {"relu", "relu"},
                                        {"relu2", "squared-relu"}};

/// The fields of `options` that `family` cannot have, in words.
Names faults_for(const Family& family, const TransformerOptions& options) {
  Json model = recipe::to_json({.model = options}).at("model");
  model["kv_heads"] = options.key_value_heads() == options.heads ? 0 : options.kv_heads;
  model["head_width"] =
      options.head_width * options.heads == options.width ? 0 : options.head_width;
  model["qkv_bias"] = options.qkv_bias && !options.bias;
  Json shape = R"({"causal": [true], "window": [0], "qk_norm": [false], "qk_gain": [false],
                   "qkv_bias": [false], "rotary_width": [0]})"_json;
  shape.update(family.shape);
  Names faults;
  for (const auto& item : shape.items()) {
    if (const Json& own = model[item.key()]; std::ranges::count(item.value(), own) == 0) {
      Names words;
      std::ranges::transform(item.value(), std::back_inserter(words), io::brief);
      faults.push_back(c10::str("model.", item.key(), " is ", io::brief(own), ", not ",
                                c10::Join(" or ", words)));
    }
  }
  return faults;
}

const Family& nearest_family(const TransformerOptions& options) {
  const auto distance = [&](const Family& family) {
    const bool is_rotary = family.shape["positions"][0] == "rotary";
    return std::pair{is_rotary != (options.positions == Positions::Rotary),
                     faults_for(family, options).size()};
  };
  return *std::ranges::min_element(kFamilies, {}, distance);
}

void require(bool supported, const Json& config, const std::string& key,
             const std::string& source) {
  TORCH_CHECK(supported, source, " sets ", key, " to ", io::brief(io::field(config, key.c_str())),
              ", which is not supported");
}

/// What `transformers` reads in a config of any family.
void check_common_settings(const Json& config, const Family& family, const std::string& source) {
  Json required = R"({"is_causal": true, "partial_rotary_factor": 1, "quantization_config": null,
                      "sliding_window": null, "attention_chunk_size": null, "pruned_heads": null,
                      "per_layer_config": null, "kv_sharing_modes": null})"_json;
  required.update(family.required);
  for (const auto& item : required.items()) {
    const Json& value = io::field(config, item.key().c_str());
    require(
        value.empty() || value == item.value() || std::ranges::count(family.unread, item.key()) > 0,
        config, item.key(), source);
  }
  for (const Json& type : io::field(config, "layer_types")) {
    require(type == "full_attention", config, "layer_types", source);
  }
}

/// The recipe's fields for the config's rotary settings, in their older or their newer form.
Json rotary_fields(const Json& config, const std::string& source) {
  Json fields = Json::object();
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const Json rope = io::field(config, key).is_null() ? Json::object() : config[key];
    const Json type = rope.value("rope_type", rope.value("type", "default"));
    TORCH_CHECK(type == "default" || type == "llama3", source, " sets ", key,
                " to the rotary scaling ", io::brief(type), ", which is not supported");
    require(rope.value("partial_rotary_factor", 1.0) == 1, rope, "partial_rotary_factor", source);
    if (rope.contains("rope_theta")) {
      fields["rotary_base"] = rope["rope_theta"];
    }
    for (const auto& [field, theirs] : kStretchKeys) {
      if (type == "llama3" && rope.at("factor") != 1) {
        fields[field] = rope.at(theirs);
      }
    }
  }
  return fields;
}

Json value_in(const Json& config, const Family::Setting& setting, const std::string& source) {
  Json value = setting.fallback;
  for (const std::string& key : setting.keys) {
    if (const Json& given = io::field(config, key.c_str()); !given.is_null()) {
      require(value.is_number_integer() ? given.is_number_unsigned()
                                        : !value.is_string() || kActivations.contains(given),
              config, key, source);
      value = given;
    }
  }
  return setting.fallback.is_string() ? kActivations.at(value) : value;
}

/// Moves the tensors `sources` of `from`, if it has them all, to the `targets` of `to`.
void restack(StateDict& from, const Names& sources, StateDict& to, const Names& targets,
             bool transposes_from, bool transposes_to) {
  if (!std::ranges::all_of(sources,
                           [&](const auto& x) { return from.contains(x) && from[x].dim() > 0; })) {
    return;
  }
  const auto turned = [](const at::Tensor& x, bool wanted) {
    return wanted && x.dim() == 2 ? x.t() : x;
  };
  std::vector<at::Tensor> parts;
  for (const std::string& name : sources) {
    parts.push_back(turned(from.extract(name).mapped(), transposes_from));
  }
  parts = (parts.size() == 1 ? parts[0] : at::cat(parts)).tensor_split(std::ssize(targets));
  for (std::size_t i = 0; i < targets.size(); ++i) {
    to[targets[i]] = turned(parts[i], transposes_to);
  }
}

/// Calls `visit(theirs, ours, is_transposed)` for every tensor that a model may have.
template <class Visit>
void for_each_weight(const Family& family, const std::string& prefix, std::int64_t layers,
                     const Visit& visit) {
  visit({"lm_head.weight"}, {"head"}, false);
  for (const auto& [theirs, ours] : family.weights) {
    const bool in_layer = theirs[0].find('#') != std::string::npos;
    for (std::int64_t layer = 0; layer < (in_layer ? layers : 1); ++layer) {
      for (const char* term : {"weight", "bias"}) {
        const auto filled = [&](Names names, const std::string& start) {
          for (std::string& name : names) {
            c10::ReplaceAll(name.insert(0, start), "#", std::to_string(layer));
            c10::ReplaceAll(name, "*", term);
          }
          return names;
        };
        visit(filled(theirs, prefix), filled(ours, in_layer ? "blocks.#." : ""),
              in_layer && family.is_transposed);
      }
    }
  }
}

}  // namespace

TransformerOptions options_of_config(const Json& config, const std::string& source) {
  const Json& type = io::field(config, "model_type");
  const auto* family =
      std::ranges::find_if(kFamilies, [&](auto& x) { return type == x.model_type; });
  TORCH_CHECK(family != kFamilies.end(), source, " has the model_type ", io::brief(type),
              ", which is not supported; gpt2, llama, qwen2 and qwen3 are");
  return io::reading(source, [&] {
    check_common_settings(config, *family, source);
    Json model = Json::object();
    for (const Family::Setting& setting : family->settings) {
      const Json value = value_in(config, setting, source);
      require(model.emplace(setting.field, value).first.value() == value, config, setting.keys[0],
              source);
    }
    for (const auto& item : family->shape.items()) {
      model.emplace(item.key(), item.value()[0]);
    }
    if (model.contains("rotary_base")) {
      model.update(rotary_fields(config, source));
    }
    const TransformerOptions sized{.vocab_size = model["vocab_size"]};
    model.erase("vocab_size");
    TransformerOptions options =
        recipe::from_json({{"model", model}}, source, {.model = sized}).model;
    const Json& head_width = io::field(config, "head_dim");
    require(head_width.is_null() || options.heads < 1 || head_width == options.width_of_a_head(),
            config, "head_dim", source);
    if (options.heads > 0 && options.width % options.heads == 0 &&
        options.head_width == options.width / options.heads) {
      options.head_width = 0;
    }
    return options;
  });
}

Json config_of_options(const TransformerOptions& options) {
  const Family& family = nearest_family(options);
  Names faults = faults_for(family, options);
  if (options.width % options.heads != 0) {
    faults.emplace_back("model.heads does not divide model.width");
  }
  TORCH_CHECK(
      faults.empty(),
      "only the shapes of GPT-2, Llama, Qwen2 and Qwen3 can be exported. This model is nearest to ",
      family.name, ", but ", c10::Join("; ", faults));
  Json model = recipe::to_json({.model = options}).at("model");
  model.update({{"vocab_size", options.vocab_size},
                {"kv_heads", options.key_value_heads()},
                {"head_width", options.width_of_a_head()},
                {"mlp_width", options.hidden_width()}});
  Json config{{"model_type", family.model_type}, {"architectures", {family.architecture}}};
  for (const auto& [field, keys, fallback] : family.settings) {
    const auto theirs =
        std::ranges::find(kActivations, model[field], [](auto& x) { return x.second; });
    config[keys[0]] = fallback.is_string() ? theirs->first : model[field];
  }
  for (const auto& [field, theirs] : kStretchKeys) {
    if (options.rotary_stretch != 1) {
      config["rope_scaling"].update({{"rope_type", "llama3"}, {theirs, model[field]}});
    }
  }
  for (const std::string& key : family.dropouts) {
    config[key] = options.dropout;
  }
  return config;
}

StateDict from_hugging_face(const StateDict& theirs, const TransformerOptions& options) {
  const Family& family = nearest_family(options);
  StateDict rest;
  for (const auto& [name, tensor] : theirs) {  // older checkpoints also hold masks and frequencies
    if (!name.ends_with(".attn.bias") && !name.ends_with(".attn.masked_bias") &&
        !name.ends_with(".inv_freq")) {
      rest[name.substr(name.starts_with(family.prefix) ? family.prefix.size() : 0)] = tensor;
    }
  }
  StateDict ours;
  for_each_weight(family, "", std::min(options.layers, std::ssize(rest)),
                  [&](const Names& from, const Names& to, bool turns) {
                    restack(rest, from, ours, to, turns, false);
                  });
  ours.merge(rest);
  if (options.tied && ours.contains("head")) {  // either name may be the one that was saved
    ours.try_emplace("token_embedding", ours["head"]);
    if (ours["head"].to(at::kFloat).equal(ours["token_embedding"].to(at::kFloat))) {
      ours.erase("head");
    }
  }
  return ours;
}

StateDict to_hugging_face(StateDict ours, const TransformerOptions& options) {
  const Family& family = nearest_family(options);
  const bool has_adjacent_pairs =
      options.positions == Positions::Rotary && options.rotary_pairing == RotaryPairing::Adjacent;
  for (auto& [name, rows] : ours) {
    if (has_adjacent_pairs &&
        (name.find(".W_q.") != std::string::npos || name.find(".W_k.") != std::string::npos ||
         name.ends_with("_gain"))) {
      // In this order every dot product stays as it is, but the pairs are halves.
      rows =
          rows.unflatten(0, {-1, options.width_of_a_head() / 2, 2}).transpose(1, 2).flatten(0, 2);
    } else if (family.always_has_biases && name.ends_with(".weight")) {
      ours.try_emplace(name.substr(0, name.rfind('.')) + ".bias", rows.new_zeros(rows.size(0)));
    }
  }
  StateDict theirs;
  for_each_weight(family, family.prefix, options.layers,
                  [&](const Names& to, const Names& from, bool turns) {
                    restack(ours, from, theirs, to, false, turns);
                  });
  TORCH_CHECK(ours.empty(), "no family that can be exported has a head gate, but this model has ",
              ours.begin()->first);
  return theirs;
}

}  // namespace headwise::formats
