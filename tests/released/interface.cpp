// A program written against the first release, with every public name that it had. It must compile
// and pass with every later one, so it is never edited: new names go in a new file.
#include <headwise/headwise.h>
#include <headwise/io/safetensors.h>
#include <headwise/model/sampling.h>
#include <headwise/model/transformer.h>
#include <headwise/model/transformer_options.h>
#include <headwise/nn/attention_head.h>
#include <headwise/nn/convert.h>
#include <headwise/nn/dot_product.h>
#include <headwise/nn/key_value_cache.h>
#include <headwise/nn/multi_head_attention.h>
#include <headwise/nn/multi_head_base.h>
#include <headwise/nn/overloaded_forward.h>
#include <headwise/nn/per_head_attention.h>
#include <headwise/nn/projections.h>
#include <headwise/ops/attention.h>
#include <headwise/ops/rotary.h>
#include <headwise/text/corpus.h>
#include <headwise/text/tokenizer.h>
#include <headwise/train/dataset.h>
#include <headwise/train/device.h>
#include <headwise/train/language_model.h>
#include <headwise/train/recipe.h>
#include <headwise/train/train_options.h>
#include <headwise/train/trainer.h>
#include <torch/nn/modules/container/sequential.h>

#include <fstream>

namespace {

using namespace headwise;
using torch::Tensor;
namespace fs = std::filesystem;

template <class... Enums>
constexpr bool count_from_zero(Enums... values) {
  int next = 0;
  return ((static_cast<int>(values) == next++) && ...);
}
static_assert(count_from_zero(Backend::Auto, Backend::Reference, Backend::Flash, Backend::Torch));
static_assert(count_from_zero(RotaryPairing::Adjacent, RotaryPairing::SplitHalves));
static_assert(count_from_zero(Projection::Query, Projection::Key, Projection::Value,
                              Projection::Output));
static_assert(count_from_zero(WeightLayout::Separate, WeightLayout::PerHead,
                              WeightLayout::PyTorch));
static_assert(count_from_zero(Positions::Learned, Positions::Sinusoidal, Positions::Rotary,
                              Positions::Alibi));
static_assert(count_from_zero(Norm::Layer, Norm::Rms));
static_assert(count_from_zero(Mlp::Gelu, Mlp::SquaredRelu, Mlp::SwiGlu, Mlp::None, Mlp::GeluTanh));
static_assert(count_from_zero(AttentionForm::Fused, AttentionForm::PerHead));
static_assert(count_from_zero(Task::Text, Task::Reverse, Task::Sort, Task::Recall));
static_assert(count_from_zero(OptimizerKind::AdamW, OptimizerKind::Muon));
static_assert(count_from_zero(Decay::Cosine, Decay::Linear, Decay::None));

bool near(const Tensor& a, const Tensor& b) { return a.allclose(b, 1e-4, 1e-5); }

void use_functions() {
  const Tensor x = torch::randn({1, 2, 3, 4});
  const AttentionOptions options = AttentionOptions()
                                       .scale(0.5)
                                       .causal(true)
                                       .query_offset(0)
                                       .window(2)
                                       .mask(torch::ones({3, 3}, torch::kBool))
                                       .key_mask(torch::ones({1, 3}, torch::kBool))
                                       .segments(torch::zeros({1, 3}, torch::kLong))
                                       .bias(torch::randn({3, 3}))
                                       .alibi(torch::ones({2}))
                                       .softcap(5)
                                       .sinks(torch::zeros({2}))
                                       .dropout(0)
                                       .backend(parse_backend("torch"));
  TORCH_CHECK(near(attention(x, x, x, options), attention_weights(x, x, options).matmul(x)));
  TORCH_CHECK(near(attention(x, x, x), attention_weights(x, x).matmul(x)));
  const Tensor wide = x.to(torch::kDouble);
  const BackendChoice choice = choose_backend(wide, wide, wide);
  const BackendChoice::Refusal first = choice.declined.at(0);
  TORCH_CHECK(backend_name(choice.backend) == "reference" && first.backend == Backend::Flash &&
              !first.reason.empty());
  const auto halves = RotaryOptions().pairing(RotaryPairing::SplitHalves).base(100);
  TORCH_CHECK(near(rotary(x, torch::zeros({3})), rotary(x, torch::zeros({3}), halves)));
}

template <class Impl>
void use_module(torch::nn::ModuleHolder<Impl> module, const std::string& name) {
  const Tensor x = torch::randn({2, 3, 8});
  const AttentionOptions causal = AttentionOptions().causal(true);
  TORCH_CHECK(near(module(x), module(x, x, x)) && near(module(x, causal), module(x, x, x, causal)));
  TORCH_CHECK(near(module->weights(x), module->weights(x, x, {})));
  TORCH_CHECK(near(module->weights(x, causal), module->weights(x, x, causal)));
  TORCH_CHECK(near(torch::nn::Sequential(module)->forward(x), module->forward(x)));
  TORCH_CHECK(near(module->clone()->template as<Impl>()->forward(x), module->forward(x)));
  TORCH_CHECK(c10::str(*module).starts_with("headwise::" + name + "("));
}

void use_projections(Projections& module) {
  module.set_weight(Projection::Query, module.weight(Projection::Key));
  module.set_weight(Projection::Value, 0, module.weight(Projection::Query, 0));
  module.set_bias(Projection::Query, module.bias(Projection::Key));
  module.set_bias(Projection::Value, 0, module.bias(Projection::Query, 0));
  TORCH_CHECK(module.weight(Projection::Value, 0).equal(module.weight(Projection::Key, 0)));
  TORCH_CHECK(module.bias(Projection::Value, 0).equal(module.bias(Projection::Key, 0)));
}

/// A user's own module, on the protected members.
struct OwnModule : MultiHeadAttentionBase {
  OwnModule() : MultiHeadAttentionBase(MultiHeadAttentionOptions(2, 1)) {}
  Tensor forward(const Tensor& x) const { return gated(x); }

  Tensor matrix = torch::randn({2, 2});
  Tensor vector = torch::randn({2});

 protected:
  Stored stored(Projection /*projection*/) const override {
    return {.weights = {matrix}, .biases = {vector}, .heads = 1};
  }
};

template <class Options>
Options with_every_option(Options options) {
  return options.d_model(8)
      .d_k(4)
      .d_v(4)
      .kdim(8)
      .vdim(8)
      .bias(true)
      .dropout(0)
      .qk_norm(true)
      .rotary(RotaryOptions());
}

void use_modules(const fs::path& folder) {
  use_module<DotProductAttentionImpl>(DotProductAttention(), "DotProductAttention");
  use_module<ScaledDotProductAttentionImpl>(ScaledDotProductAttention(),
                                            "ScaledDotProductAttention");
  use_module<AttentionHeadImpl>(AttentionHead(8, 4), "AttentionHead");
  use_module<PerHeadMultiHeadAttentionImpl>(PerHeadMultiHeadAttention(8, 2),
                                            "PerHeadMultiHeadAttention");
  use_module<MultiHeadAttentionImpl>(MultiHeadAttention(8, 2), "MultiHeadAttention");

  const auto options =
      with_every_option(MultiHeadAttentionOptions(1, 1).num_heads(2).num_kv_heads(2));
  AttentionHead head(with_every_option(AttentionHeadOptions(1, 1)));
  PerHeadMultiHeadAttention per_head(options);
  MultiHeadAttention fused(options);
  OwnModule own;
  head->reset_parameters();
  per_head->reset_parameters();
  fused->reset_parameters();
  for (Projections* module :
       std::vector<Projections*>{head.get(), per_head.get(), fused.get(), &own}) {
    use_projections(*module);
  }
  TORCH_CHECK(own.forward(own.vector).equal(own.vector));
  head->load_state_dict(per_head->head(1)->state_dict());
  TORCH_CHECK(head->linear_q && head->linear_k && head->linear_v && head->attention &&
              head->options.d_k() == 4 && per_head->heads->size() == 2 && per_head->linear_o);
  TORCH_CHECK(fused->linear_qkv && fused->linear_o && fused->options.d_v() == 4 &&
              !fused->linear_q && !fused->linear_k && !fused->linear_v);

  const fs::path file = folder / "weights.safetensors";
  save_safetensors(file, per_head->state_dict(WeightLayout::PyTorch), {{"note", "kept"}});
  const StateDict state = load_safetensors(file);
  fused->load_state_dict(state);
  TORCH_CHECK(state.contains("in_proj_weight") && fused->state_dict().contains("W_q.weight") &&
              load_safetensors_metadata(file).at("note") == "kept");
  const Tensor x = torch::randn({1, 3, 8});
  TORCH_CHECK(near(to_fused(per_head)(x), to_per_head(fused)(x)));
  fused->set_head_gate(torch::ones({2}));
  TORCH_CHECK(fused->head_gate().defined());

  const torch::NoGradGuard no_grad;
  const auto sizes = KeyValueCacheOptions(9, 9).batch(1).capacity(4).window({}).grow(true);
  KeyValueCache cache = fused->make_cache(sizes);
  TORCH_CHECK(near(fused(x, cache), fused(x)) && fused(x, cache, AttentionOptions()).defined());
  const KeyValueCache copy = cache.clone();
  cache.clear();
  TORCH_CHECK(copy.length() == 6 && copy.real_lengths().item<int>() == 6 && copy.capacity() == 8 &&
              copy.options().grow() && copy.keys().sizes() == copy.values().sizes());
  cache = KeyValueCache(sizes, 1, 8, 8, torch::kFloat);
  const Tensor heads = x.unsqueeze(1);
  TORCH_CHECK(near(cache.attend(heads, heads, heads), attention(heads, heads, heads)));
}

/// Users may fill these by position or by name, so the fields keep their order.
Recipe whole_recipe() {
  const Recipe by_place{"",
                        {Task::Text, 0.25, 4, 10},
                        {0,
                         8,
                         1,
                         2,
                         0,
                         8,
                         16,
                         0,
                         true,
                         Positions::Learned,
                         RotaryPairing::Adjacent,
                         10000,
                         Norm::Layer,
                         1e-5,
                         Mlp::Gelu,
                         AttentionForm::Fused,
                         true,
                         false,
                         true,
                         false,
                         0,
                         0.1,
                         0.2,
                         false},
                        {3, 2, 1, 7, OptimizerKind::Muon, 0.01, 0.8, 0.9, 0.03, 0.7, 0.2, 2, 1,
                         Decay::Linear, 0.5, 0.4, 2, 5}};
  Recipe by_name{.description = "",
                 .data = {.task = Task::Text, .held_out = 0.25, .length = 4, .symbols = 10},
                 .model = {.vocab_size = 0,
                           .context = 8,
                           .layers = 1,
                           .heads = 2,
                           .kv_heads = 0,
                           .width = 8,
                           .mlp_width = 16,
                           .window = 0,
                           .causal = true,
                           .positions = Positions::Learned,
                           .rotary_pairing = RotaryPairing::Adjacent,
                           .rotary_base = 10000,
                           .norm = Norm::Layer,
                           .norm_epsilon = 1e-5,
                           .mlp = Mlp::Gelu,
                           .attention = AttentionForm::Fused,
                           .scaled = true,
                           .qk_norm = false,
                           .bias = true,
                           .tied = false,
                           .dropout = 0,
                           .init_std = 0.1,
                           .embedding_std = 0.2,
                           .zero_init = false},
                 .train = {.steps = 3,
                           .batch = 2,
                           .accumulation = 1,
                           .seed = 7,
                           .optimizer = OptimizerKind::Muon,
                           .learning_rate = 0.01,
                           .beta1 = 0.8,
                           .beta2 = 0.9,
                           .muon_rate = 0.03,
                           .muon_momentum = 0.7,
                           .weight_decay = 0.2,
                           .clip = 2,
                           .warmup = 1,
                           .decay = Decay::Linear,
                           .decay_share = 0.5,
                           .final_share = 0.4,
                           .eval_every = 2,
                           .eval_sequences = 5}};
  TORCH_CHECK(by_place.data.symbols == by_name.data.symbols &&
              by_place.model.embedding_std == by_name.model.embedding_std &&
              by_place.train.eval_sequences == by_name.train.eval_sequences);
  return by_name;
}

/// A user's own tokens and data: only these virtual functions need a body.
struct Digits : Tokenizer {
  std::int64_t size() const override { return 10; }
  std::vector<std::int64_t> encode(std::string_view text) const override {
    return std::vector<std::int64_t>(text.size(), 1);
  }
  std::string decode(std::int64_t token) const override { return std::to_string(token); }
};

struct Ones : Dataset {
  std::shared_ptr<const Tokenizer> tokenizer() const override { return std::make_shared<Digits>(); }
  std::string fingerprint() const override { return "ones"; }
  std::int64_t sequence_length() const override { return 4; }
  bool has_answers() const override { return true; }
  Batch draw(std::int64_t sequences) const override {
    const Tensor ones = torch::ones({sequences, 4}, torch::kLong);
    return {.inputs = ones, .targets = ones * Batch::kNoTarget};
  }
  std::int64_t held_out_sequences() const override { return 1; }
  Batch held_out(const Tensor& numbers) const override { return draw(numbers.numel()); }
};

void use_transformer() {
  LanguageModel model = new_language_model(whole_recipe(), Ones(), select_device("cpu"));
  const TransformerOptions options = model.transformer->options;
  options.check();
  TORCH_CHECK(options.parameter_count() == 840 && options.activations_per_token() > 0 &&
              options.key_value_heads() == 2 && options.hidden_width() == 16);
  Transformer transformer(options);
  transformer->reset_parameters();
  transformer->load_state_dict(model.transformer->state_dict());
  const torch::NoGradGuard no_grad;
  const Tensor tokens = torch::tensor({{1, 2, 3}});
  const Tensor logits = Transformer(options, transformer->state_dict())(tokens)[0][-1];
  TORCH_CHECK(std::abs(logits[0].item<double>() + 0.0465654) < 1e-4, "a seed gave ",
              logits[0].item<double>());
  TransformerImpl::Cache cache = transformer->make_cache(1);
  TORCH_CHECK(near(transformer->next_logits(tokens, cache)[0], logits));
  TORCH_CHECK(transformer->attention_weights(tokens).size() == 1 &&
              transformer->attention(0).options.num_heads() == 2 &&
              transformer->hidden_matrices().size() == 4);

  const SamplingOptions greedy{.temperature = 0, .top_k = 0, .top_p = 1, .seed = 0};
  greedy.check();
  std::int64_t drawn = -1;
  generate(transformer, {1, 2, 3}, 1, greedy, [&](std::int64_t token) {
    drawn = token;
    return true;
  });
  TORCH_CHECK(sampling_probabilities(logits, greedy)[drawn].item<double>() == 1);
}

void use_text(const fs::path& file) {
  const Corpus corpus = read_corpus({file}, "utf-8");
  const auto letters = std::make_shared<CharacterTokenizer>("cba");
  const Corpus again = retokenize({corpus.tokens, corpus.tokenizer, corpus.fingerprint}, letters);
  TORCH_CHECK(again.tokens[0].item<int>() == 2 && letters->characters() == "cba");
  Utf8Stream stream;
  TORCH_CHECK(stream.add("a\xC3") == "a" && stream.finish() == "\uFFFD");
  try {
    load_tokenizer(file);
  } catch (const c10::Error&) {
    return;
  }
  TORCH_CHECK(false, "a plain text was taken for a tokenizer");
}

void use_trainer(const fs::path& folder, const fs::path& text) {
  std::ofstream(folder / "recipe.json") << R"({"data": {"task": "sort"}})";
  Recipe recipe = read_recipe(folder / "recipe.json");
  recipe.set("length", "3");
  TORCH_CHECK(generated_dataset(recipe.data, recipe.model, torch::kCPU)->has_answers());

  recipe = whole_recipe();
  recipe.train.check();
  TORCH_CHECK(recipe.train.schedule(0) == 1);
  const std::shared_ptr<Dataset> data =
      text_dataset(read_corpus({text}), recipe.data, recipe.model, torch::kCPU);
  const LanguageModel model = new_language_model(recipe, *data, torch::kCPU);
  const Objective made = language_objective(model, data);
  const Objective objective{.model = made.model,
                            .loss = made.loss,
                            .evaluate = made.evaluate,
                            .hidden_matrices = made.hidden_matrices,
                            .identity = made.identity,
                            .export_model = made.export_model};
  Trainer trainer(objective, recipe.train,
                  {.directory = folder / "run",
                   .resume = false,
                   .save_every = 0,
                   .bfloat16 = false,
                   .cuda_graph = false});
  TORCH_CHECK(!trainer.run([](const StepReport& report) { return report.step < 1; }));
  TORCH_CHECK(trainer.run() && trainer.steps_done() == 3 && !trainer.earlier_steps());
  const StepReport last = trainer.history().back();
  const Evaluation evaluation = last.evaluation.value_or(Evaluation{0, 1});
  TORCH_CHECK(last.loss > 0 && last.seconds > 0 && evaluation.loss > 0 && !evaluation.accuracy);

  save_language_model({model.recipe, model.tokenizer, model.transformer, 1, {}}, folder);
  const LanguageModel tuned =
      model_to_fine_tune(load_language_model(folder), recipe, *data, torch::kCPU);
  TORCH_CHECK(tuned.start_token == 1 && tuned.end_tokens.empty() &&
              tuned.encode_prompt("").at(0) == 1);
  std::string added;
  tuned.continue_text("ab", 5, {},
                      [&](const std::string& more) { return !(added += more).empty(); });
  TORCH_CHECK(added.size() == 5);
}

}  // namespace

int main() {
  const fs::path folder = fs::current_path() / "released-interface";
  fs::remove_all(folder);
  fs::create_directory(folder);
  std::ofstream(folder / "text.txt") << "abcabcabcabcabcabcabcabc";
  use_functions();
  use_modules(folder);
  use_transformer();
  use_text(folder / "text.txt");
  use_trainer(folder, folder / "text.txt");
  fs::remove_all(folder);
}
