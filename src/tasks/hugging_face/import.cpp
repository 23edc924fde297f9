#include "tasks/hugging_face/import.h"

#include <ATen/ops/cat.h>

#include <regex>

namespace headwise::tasks {
namespace {

using io::Json;

class Config {
 public:
  Config(const Json& json, const std::string& source) : json_(json), source_(source) {}

  template <class T>
  T get(const char* key, const T& fallback) const {
    const Json& value = io::field(json_, key);
    return value.is_null() ? fallback : value.get<T>();
  }

  void require(bool supported, const char* key) const {
    TORCH_CHECK(supported, source_, " sets ", key, " to ", io::brief(io::field(json_, key)),
                ", which is not supported");
  }

  /// What `transformers` reads in a config of any family.
  void check_common_fields() const {
    require(get("is_causal", true), "is_causal");
    for (const char* key : {"quantization_config", "sliding_window", "attention_chunk_size",
                            "per_layer_config", "kv_sharing_modes", "pruned_heads"}) {
      require(io::field(json_, key).empty(), key);
    }
    for (const Json& type : io::field(json_, "layer_types")) {
      require(type == "full_attention", "layer_types");
    }
  }

  /// It also takes Llama's names for four of its sizes.
  TransformerOptions gpt2() const {
    for (const char* feature : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
      require(!get(feature, false), feature);
    }
    const std::map<std::string, Mlp> activations{{"gelu", Mlp::Gelu},
                                                 {"gelu_new", Mlp::GeluTanh},
                                                 {"gelu_pytorch_tanh", Mlp::GeluTanh},
                                                 {"relu2", Mlp::SquaredRelu}};
    const auto activation = get<std::string>("activation_function", "gelu_new");
    require(activations.contains(activation), "activation_function");
    return {.vocab_size = size("vocab_size", 50257),
            .context = size("max_position_embeddings", size("n_positions", 1024)),
            .layers = size("num_hidden_layers", size("n_layer", 12)),
            .heads = size("num_attention_heads", size("n_head", 12)),
            .width = size("hidden_size", size("n_embd", 768)),
            .mlp_width = size("n_inner", 0),
            .norm_epsilon = get("layer_norm_epsilon", 1e-5),
            .mlp = activations.at(activation),
            .scaled = get("scale_attn_weights", true),
            .bias = true,
            .tied = get("tie_word_embeddings", true)};
  }

  TransformerOptions llama() const {
    const std::int64_t heads = size("num_attention_heads", 32);
    const std::int64_t width = size("hidden_size", 4096);
    const std::int64_t head_width = width / std::max<std::int64_t>(heads, 1);
    require(size("head_dim", head_width) == head_width, "head_dim");
    require(get<std::string>("hidden_act", "silu") == "silu", "hidden_act");
    require(get("mlp_bias", false) == get("attention_bias", false),
            get("mlp_bias", false) ? "mlp_bias" : "attention_bias");
    return {.vocab_size = size("vocab_size", 32000),
            .context = size("max_position_embeddings", 2048),
            .layers = size("num_hidden_layers", 32),
            .heads = heads,
            .kv_heads = size("num_key_value_heads", 0),
            .width = width,
            .mlp_width = size("intermediate_size", 11008),
            .positions = Positions::Rotary,
            .rotary_pairing = RotaryPairing::SplitHalves,
            .rotary_base = rotary_base(),
            .norm = Norm::Rms,
            .norm_epsilon = get("rms_norm_eps", 1e-6),
            .mlp = Mlp::SwiGlu,
            .bias = get("mlp_bias", false),
            .tied = get("tie_word_embeddings", false)};
  }

 private:
  std::int64_t size(const char* key, std::int64_t fallback) const {
    const Json& value = io::field(json_, key);
    require(value.is_null() || value.is_number_unsigned(), key);
    return get(key, fallback);
  }

  double rotary_base() const {
    double base = get("rope_theta", 10000.0);
    require(get("partial_rotary_factor", 1.0) == 1, "partial_rotary_factor");
    for (const char* key : {"rope_scaling", "rope_parameters"}) {
      const Config rope(io::field(json_, key), source_);
      const auto type = rope.get("rope_type", rope.get<std::string>("type", "default"));
      TORCH_CHECK(type == "default", source_, " sets ", key, " to the rotary scaling ",
                  io::brief(type), ", which is not supported");
      rope.require(rope.get("partial_rotary_factor", 1.0) == 1, "partial_rotary_factor");
      base = rope.get("rope_theta", base);
    }
    return base;
  }

  const Json& json_;
  const std::string& source_;
};

/// Patterns for the two families' names, and what each becomes.
const std::vector<std::pair<std::regex, std::string>>& renamings() {
  static const std::vector<std::pair<std::regex, std::string>> kRenamings{
      {std::regex(R"(^(transformer|model)\.)"), ""},
      {std::regex(R"(^(wte|embed_tokens)\.weight$)"), "token_embedding"},
      {std::regex(R"(^wpe\.weight$)"), "position_embedding"},
      {std::regex(R"(^lm_head\.weight$)"), "head"},
      {std::regex(R"(^(ln_f|norm)\.)"), "final_norm."},
      {std::regex(R"(^(h|layers)\.)"), "blocks."},
      {std::regex(R"(\.(ln_1|input_layernorm)\.)"), ".attention_norm."},
      {std::regex(R"(\.(ln_2|post_attention_layernorm)\.)"), ".mlp_norm."},
      {std::regex(R"(\.self_attn\.([qkvo])_proj\.)"), ".attention.W_$1."},
      {std::regex(R"(\.attn\.c_proj\.)"), ".attention.W_o."},
      {std::regex(R"(\.mlp\.c_fc\.)"), ".mlp_in."},
      {std::regex(R"(\.mlp\.(c_proj|down_proj)\.)"), ".mlp_out."}};
  return kRenamings;
}

std::string with_part(std::string name, std::string_view old_part, std::string_view new_part) {
  return name.replace(name.find(old_part), old_part.size(), new_part);
}

}  // namespace

TransformerOptions hugging_face_options(const Json& config, const std::string& source) {
  const Json& family = io::field(config, "model_type");
  TORCH_CHECK(family == "gpt2" || family == "llama", source, " has the model_type ",
              io::brief(family), ", which is not supported; gpt2 and llama are");
  const Config settings(config, source);
  return io::reading(source, [&] {
    settings.check_common_fields();
    return family == "gpt2" ? settings.gpt2() : settings.llama();
  });
}

StateDict from_hugging_face(const StateDict& state, const TransformerOptions& options) {
  StateDict renamed;
  for (const auto& [original, stored] : state) {
    // Masks and tables that older checkpoints hold beside the weights.
    if (original.ends_with(".attn.bias") || original.ends_with(".attn.masked_bias") ||
        original.ends_with(".inv_freq")) {
      continue;
    }
    std::string name = original.substr(0, 200);
    const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
    const at::Tensor tensor =
        has(".c_") && stored.dim() == 2 ? stored.t() : stored;  // GPT-2's are [in, out]
    for (const auto& [pattern, replacement] : renamings()) {
      name = std::regex_replace(name, pattern, replacement);
    }
    if (has(".attn.c_attn.") && tensor.dim() > 0) {
      const std::vector<at::Tensor> parts = tensor.tensor_split(3);
      for (std::size_t i = 0; i < parts.size(); ++i) {
        renamed[with_part(name, "attn.c_attn", c10::str("attention.W_", "qkv"[i]))] = parts[i];
      }
    } else if (has(".mlp.gate_proj.") &&
               state.contains(with_part(original, "gate_proj", "up_proj"))) {
      renamed[with_part(name, "mlp.gate_proj", "mlp_in")] =
          at::cat({tensor, state.at(with_part(original, "gate_proj", "up_proj"))});
    } else if (!has(".mlp.up_proj.")) {
      renamed[name] = tensor;
    }
  }
  if (options.tied && renamed.contains("head")) {  // either name may be the one that was saved
    renamed.try_emplace("token_embedding", renamed["head"]);
    if (renamed["head"].to(at::kFloat).equal(renamed["token_embedding"].to(at::kFloat))) {
      renamed.erase("head");
    }
  }
  return renamed;
}

}  // namespace headwise::tasks
