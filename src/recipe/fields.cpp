#include "recipe/fields.h"

#include <torch/csrc/jit/frontend/edit_distance.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <functional>

#include "text/encoding.h"

namespace headwise {
namespace {

using io::Json;

constexpr std::uint64_t kLargestRecipe = 1 << 20;

struct Field {
  std::string section;
  std::string name;
  std::string kind;  // completes "must be ..."
  std::function<Json()> get;
  std::function<bool(const Json&)> try_set;

  std::string key() const { return section + "." + name; }
  void set(const Json& value, const std::string& source) const {
    TORCH_CHECK(try_set(value), source, key(), " must be ", kind, ", but is ", io::brief(value));
  }
};

bool read_value(const Json& value, double& into) {
  into = value.is_number() ? value.get<double>() : into;
  return value.is_number();
}

bool read_value(const Json& value, std::int64_t& into) {
  double number = 0;
  const bool whole =
      read_value(value, number) && number == std::trunc(number) && std::abs(number) < 0x1p63;
  into = whole ? value.get<std::int64_t>() : into;
  return whole;
}

bool read_value(const Json& value, bool& into) {
  const bool on = value == true || value == "on";
  const bool known = on || value == false || value == "off";
  into = known ? on : into;
  return known;
}

class Fields {
 public:
  explicit Fields(Recipe& recipe) {
    add("task", recipe.data.task,
        {"text", "reverse", "sort", "recall", "induction", "pairs", "labels"});
    add("held_out", recipe.data.held_out);
    add("length", recipe.data.length);
    add("symbols", recipe.data.symbols);
    add("input_tokens", recipe.data.input_tokens, {"auto", "characters", "words"});
    add("answer_tokens", recipe.data.answer_tokens, {"auto", "characters", "words"});
    add_model(recipe.model);
    add_train(recipe.train);
  }

  const std::vector<Field>& all() const { return fields_; }

  /// The field with that full key; or with that name, where `allow_name` is set.
  const Field& find(const std::string& key, bool allow_name, const std::string& source) const {
    // The modules' names for the same sizes.
    static const std::map<std::string, std::string> kOtherNames{{"d_model", "width"},
                                                                {"num_heads", "heads"},
                                                                {"num_kv_heads", "kv_heads"},
                                                                {"d_k", "head_width"},
                                                                {"dim_feedforward", "mlp_width"}};
    const auto other = kOtherNames.find(key.starts_with("model.") ? key.substr(6) : key);
    const std::string& wanted = other == kOtherNames.end() ? key : other->second;
    for (const Field& field : fields_) {
      if (field.key() == key || (allow_name && field.name == wanted)) {
        return field;
      }
    }
    const std::string name = wanted.substr(wanted.rfind('.') + 1, 100);
    const auto distance = [&](const Field& field) {
      return name == initials(field.name) ? 0
                                          : torch::jit::ComputeEditDistance(
                                                name.c_str(), field.name.c_str(), /*no limit*/ 0);
    };
    TORCH_CHECK(false, source, "the key ", io::brief(key), " is unknown; did you mean ",
                std::ranges::min_element(fields_, {}, distance)->key(), "?");
  }

 private:
  /// "lr" for "learning_rate".
  static std::string initials(const std::string& name) {
    const std::size_t gap = name.find('_');
    return gap == std::string::npos ? name : std::string{name[0], name[gap + 1]};
  }

  template <class T>
  void add(const char* name, T& value) {
    const char* number = std::is_integral_v<T> ? "a whole number" : "a number";
    fields_.push_back({section_, name, std::is_same_v<T, bool> ? "true or false" : number,
                       [&value] { return Json(value); },
                       [&value](const Json& json) { return read_value(json, value); }});
  }

  /// `words` are in the order of the enumeration.
  template <class Enum>
  void add(const char* name, Enum& value, const std::vector<std::string>& words) {
    const auto get = [&value, words] { return Json(words.at(static_cast<std::size_t>(value))); };
    const auto try_set = [&value, words](const Json& json) {
      const auto word = std::ranges::find(words, json.is_string() ? json.get<std::string>() : "");
      value = word == words.end() ? value : static_cast<Enum>(word - words.begin());
      return word != words.end();
    };
    fields_.push_back({section_, name, "one of " + c10::Join(", ", words), get, try_set});
  }

  void add_model(TransformerOptions& model) {
    section_ = "model";
    add("context", model.context);
    add("layers", model.layers);
    add("heads", model.heads);
    add("kv_heads", model.kv_heads);
    add("width", model.width);
    add("head_width", model.head_width);
    add("mlp_width", model.mlp_width);
    add("window", model.window);
    add("causal", model.causal);
    add("positions", model.positions, {"learned", "sinusoidal", "rotary", "alibi", "none"});
    add("rotary_pairing", model.rotary_pairing, {"adjacent", "split-halves"});
    add("rotary_base", model.rotary_base);
    add("rotary_width", model.rotary_width);
    add("rotary_stretch", model.rotary_stretch);
    add("rotary_context", model.rotary_context);
    add("rotary_few_turns", model.rotary_few_turns);
    add("rotary_many_turns", model.rotary_many_turns);
    add("norm_epsilon", model.norm_epsilon);
    add("norm", model.norm, {"layer", "rms"});
    add("mlp", model.mlp,
        {"gelu", "gelu-tanh", "relu", "squared-relu", "swiglu", "geglu", "geglu-tanh", "none"});
    add("attention", model.attention, {"fused", "per-head"});
    add("scaled", model.scaled);
    add("qk_norm", model.qk_norm);
    add("qk_gain", model.qk_gain);
    add("bias", model.bias);
    add("qkv_bias", model.qkv_bias);
    add("tied", model.tied);
    add("dropout", model.dropout);
    add("init_std", model.init_std);
    add("embedding_std", model.embedding_std);
    add("zero_init", model.zero_init);
  }

  void add_train(TrainOptions& train) {
    section_ = "train";
    add("steps", train.steps);
    add("batch", train.batch);
    add("accumulation", train.accumulation);
    add("seed", train.seed);
    add("optimizer", train.optimizer, {"adamw", "muon"});
    add("learning_rate", train.learning_rate);
    add("beta1", train.beta1);
    add("beta2", train.beta2);
    add("muon_rate", train.muon_rate);
    add("muon_momentum", train.muon_momentum);
    add("weight_decay", train.weight_decay);
    add("clip", train.clip);
    add("warmup", train.warmup);
    add("decay", train.decay, {"cosine", "linear", "none"});
    add("decay_share", train.decay_share);
    add("final_share", train.final_share);
    add("eval_every", train.eval_every);
    add("eval_sequences", train.eval_sequences);
  }

  std::string section_ = "data";
  std::vector<Field> fields_;
};

}  // namespace

void Recipe::set(const std::string& key, const std::string& value) {
  Fields(*this).find(key, /*allow_name=*/true, "").set(recipe::typed_value(value), "");
}

Recipe read_recipe(const std::filesystem::path& path, const Recipe& defaults) {
  const std::string json = text::read_text_file(path, kLargestRecipe);
  return recipe::from_json(io::parse_json(json, path, io::Comments::Allowed), path, defaults);
}

namespace recipe {

Json typed_value(const std::string& text) {
  if (Json parsed = Json::parse(text, nullptr, /*allow_exceptions=*/false); parsed.is_primitive()) {
    return parsed;
  }
  double number = 0;
  const char* const end = text.data() + text.size();
  const auto read = std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), end, number);
  const bool is_number = read.ec == std::errc() && read.ptr == end && std::isfinite(number);
  return is_number ? Json(number) : Json(text);
}

Json to_json(Recipe recipe) {
  Json json{{"description", recipe.description}};
  const Fields fields(recipe);
  for (const Field& field : fields.all()) {
    json[field.section][field.name] = field.get();
  }
  return json;
}

std::string field_name(const std::string& key) {
  Recipe any;
  return Fields(any).find(key, /*allow_name=*/true, "").name;
}

Recipe from_json(const Json& json, const std::string& source, Recipe recipe) {
  TORCH_CHECK(json.is_object(), source, ": a recipe must be a JSON object, but is ",
              io::brief(json));
  const Fields fields(recipe);
  const std::string in_source = source + ": ";
  for (const auto& section : json.items()) {
    const std::string& name = section.key();
    const Json& content = section.value();
    if (name == "description") {
      TORCH_CHECK(content.is_string(), in_source, "description must be text");
      recipe.description = content.get<std::string>();
    } else if (name == "data" || name == "model" || name == "train") {
      TORCH_CHECK(content.is_object(), in_source, name, " must be a JSON object, but is ",
                  io::brief(content));
      for (const auto& item : content.items()) {
        fields.find(c10::str(name, ".", item.key()), /*allow_name=*/false, in_source)
            .set(item.value(), in_source);
      }
    } else {
      const std::string advice = in_source + "a recipe holds description, data, model and train";
      TORCH_CHECK(!content.is_object(), advice, ", but not ", io::brief(name));
      const Field& field = fields.find(name, /*allow_name=*/true, in_source);
      TORCH_CHECK(false, advice, "; ", field.name, " goes inside ", field.section);
    }
  }
  return recipe;
}

std::map<std::string, std::string> fields_of(Recipe recipe, const std::string& prefix) {
  std::map<std::string, std::string> values;
  const Fields fields(recipe);
  for (const Field& field : fields.all()) {
    if (field.key().starts_with(prefix)) {
      values[field.key()] = field.get().dump();
    }
  }
  return values;
}

}  // namespace recipe
}  // namespace headwise
