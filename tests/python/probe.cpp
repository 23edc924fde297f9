// Runs the library on files that the Python tests write, and writes what they compare.
//
//   probe fused|per-head INPUTS WEIGHTS RESULTS SAVED
//       a multi-head module, described in INPUTS' metadata
//   probe tensors FILE RESULTS
//       what `load_tensors` gives
//   probe load INPUTS CHECKPOINT RESULTS
//       the module that INPUTS' metadata describes, with the weights in CHECKPOINT
//   probe train RECIPE DIR
//       a run, with its first weights and all its batches
//   probe tokenize TOKENIZER TEXTS RESULTS
//       the tokens of each text in TEXTS' metadata
//   probe model DIR TEXTS RESULTS
//       a model's logits and attention weights for the text called "prompt"
//   probe batch DIR INPUTS RESULTS
//       the same for INPUTS' tokens, with any key_mask and answer
//   probe beams DIR INPUTS RESULTS
//       what beam search writes after each of INPUTS' prompts, with the sizes in its metadata
//   probe ranks DIR
//       a run of a user's own model; each rank writes what it ends with to DIR.RANK
//   probe parts DIR
//       steps whose batch is cut at random among accumulation and ranks, and the same steps uncut
//   probe rows FILE...
//       prints each table's rows, or its refusal, as a line of JSON
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/autograd/autograd.h>

#include <iostream>

#include "headwise/data/table.h"
#include "headwise/headwise.h"
#include "headwise/train/language_model.h"
#include "headwise/train/process_group.h"
#include "io/json.h"

namespace {

using Paths = std::vector<std::filesystem::path>;

template <class Module>
void probe_module(const Paths& paths) {
  auto inputs = headwise::load_safetensors(paths[0]);
  auto settings = headwise::load_safetensors_metadata(paths[0]);
  const at::Tensor query = inputs["query"].requires_grad_();
  const at::Tensor key = inputs.contains("key") ? inputs["key"] : query;
  const at::Tensor value = inputs.contains("value") ? inputs["value"] : query;
  Module module(headwise::MultiHeadAttentionOptions(query.size(-1), std::stoi(settings["heads"]))
                    .kdim(key.size(-1))
                    .vdim(value.size(-1))
                    .bias(settings["bias"] == "True"));
  module->load_state_dict(headwise::load_safetensors(paths[1]));

  const auto call = headwise::AttentionOptions().mask(inputs["mask"]).key_mask(inputs["key_mask"]);
  const at::Tensor output = module(query, key, value, call);
  output.square().sum().backward();
  headwise::save_safetensors(paths[2], {{"output", output},
                                        {"weights", module->weights(query, key, call)},
                                        {"query_gradient", query.grad()},
                                        {"w_o_gradient", module->linear_o->weight.grad()}});
  headwise::save_safetensors(paths[3], module->state_dict(headwise::WeightLayout::PyTorch));
}

/// `call(module, x, memory)` gives its output.
template <class Module, class Call>
void probe_loaded(Module module, const Paths& paths, const Call& call) {
  headwise::StateDict results = headwise::load_safetensors(paths[0]);
  const at::Tensor x = results["x"].requires_grad_();
  const at::Tensor memory = results["memory"].requires_grad_();
  headwise::load_module(*module, paths[1], "model");
  module->eval();
  results["output"] = call(module, x, memory);
  results["output"].sin().sum().backward();
  results["x"] = x.grad();
  results["memory"] = memory.grad();

  // PyTorch's gradients are put into this module's order by loading them as weights.
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> expected;
  headwise::load_module(*module, paths[1], "gradients");
  for (const at::Tensor& parameter : module->parameters()) {
    gradients.push_back(parameter.grad().flatten());
    expected.push_back(parameter.flatten());
  }
  results["gradients"] = at::cat(gradients);
  results["expected_gradients"] = at::cat(expected);
  headwise::save_safetensors(paths[2], results);
}

void probe_loading(const Paths& paths) {
  using namespace headwise;
  auto settings = load_safetensors_metadata(paths[0]);
  const bool fused = settings["form"] == "fused";
  const auto layer = TransformerLayerOptions(16, 4)
                         .dim_feedforward(24)
                         .norm_first(settings["norm_first"] == "True")
                         .attention(fused ? AttentionForm::Fused : AttentionForm::PerHead);
  const auto causal = AttentionOptions().causal(true);
  const auto padded = AttentionOptions().key_mask(at::arange(7) < at::tensor({7, 3}).unsqueeze(1));
  const auto cross = [](const AttentionOptions& call) {
    return [=](auto& module, auto& x, auto& memory) { return module(x, memory, memory, call); };
  };
  if (settings["kind"] == "head") {
    probe_loaded(AttentionHead(16, 4), paths, cross({}));
  } else if (settings["kind"] == "encoder") {
    probe_loaded(TransformerEncoderLayer(layer), paths, [&](auto& module, auto& x, auto& memory) {
      return module(x, causal) + module(memory, padded).slice(1, 0, 1);
    });
  } else if (settings["kind"] == "decoder") {
    probe_loaded(TransformerDecoderLayer(layer), paths, [&](auto& module, auto& x, auto& memory) {
      return module(x, memory, causal, padded);
    });
  } else if (fused) {
    probe_loaded(MultiHeadAttention(16, 4), paths, cross(padded));
  } else {
    probe_loaded(PerHeadMultiHeadAttention(16, 4), paths, cross(padded));
  }
}

void probe_training(const Paths& paths) {
  const headwise::Recipe recipe = headwise::read_recipe(paths[0]);
  const auto data = headwise::generated_dataset(recipe, at::kCPU);
  headwise::LanguageModel model = headwise::new_language_model(recipe, *data, at::kCPU);
  const headwise::StateDict first_weights = model.transformer->state_dict();

  // The gradients are written through a model that holds them as its weights.
  const auto holder = model.transformer->clone();

  // Drawing from a copy of the generator's state gives the batch that the loss is about to draw.
  headwise::StateDict record;
  headwise::Objective objective = headwise::language_objective(model, data);
  objective.loss = [&, loss = objective.loss](std::int64_t number) {
    at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
    const at::Tensor state = generator.get_state();
    const headwise::Batch batch = data->draw(recipe.train.batch, 0);
    generator.set_state(state);
    record[c10::str("inputs.", number)] = batch.inputs;
    record[c10::str("targets.", number)] = batch.targets;
    if (number == 0) {
      record["logits"] = model.transformer(batch.inputs);
      loss(number).backward();
      for (const auto& parameter : model.transformer->named_parameters()) {
        holder->named_parameters()[parameter.key()].detach().copy_(parameter->grad());
      }
      headwise::save_safetensors(paths[1] / "gradients.safetensors",
                                 holder->as<headwise::Transformer>()->state_dict());
      model.transformer->zero_grad();
      generator.set_state(state);
    }
    return loss(number);
  };
  headwise::Trainer(objective, recipe.train, {paths[1]}).run();
  headwise::save_safetensors(paths[1] / "first.safetensors", first_weights);
  headwise::save_safetensors(paths[1] / "record.safetensors", record);
}

/// Its rows are all alike, so only dropout can make the ranks' losses differ.
at::Tensor loss_with_dropout() {
  const headwise::Recipe recipe{.model = {.context = 8, .dropout = 0.5}, .train = {.batch = 6}};
  const auto tokens = std::make_shared<headwise::PieceTokenizer>("ab");
  const auto data = headwise::text_dataset({at::zeros(100, at::kByte), tokens}, recipe, at::kCPU);
  return headwise::language_objective(headwise::new_language_model(recipe, *data, at::kCPU), data)
      .loss(0);
}

/// Three batches make a step, on one process or on three. Each uses one of four parameters, so
/// ranks have different gradients, and one parameter has none.
void probe_ranks(const Paths& paths) {
  const headwise::ProcessGroup group;
  torch::manual_seed(group.rank());
  const auto model = std::make_shared<torch::nn::Module>();
  for (const char* name : {"a", "b", "c", "d"}) {
    model->register_parameter(name, at::randn({2, 3}));
  }
  model->register_parameter("tied", model->parameters()[0]);
  const at::Tensor buffer = model->register_buffer("buffer", at::zeros({}));
  const auto loss = [&](std::int64_t batch) {
    buffer.add_(batch);
    return (model->parameters()[batch % 4] - std::sin(batch)).square().sum();
  };
  headwise::TrainOptions options{.steps = 30, .learning_rate = 0.1, .warmup = 0};
  options.accumulation = 3 / group.count();
  headwise::Trainer trainer({model, loss}, options, {paths[0]});
  trainer.run([&](const auto& report) { return report.step < 10 || group.rank() > 0; });
  trainer.run(
      [&](const auto& report) { return report.step < 20 || group.rank() + 1 < group.count(); });
  std::vector<double> losses;
  for (const headwise::StepReport& report : trainer.history()) {
    losses.push_back(report.loss);
  }
  headwise::save_safetensors(c10::str(paths[0].string(), '.', group.rank()),
                             {{"weights", at::stack(model->parameters())},
                              {"losses", at::tensor(losses)},
                              {"buffer", buffer},
                              {"loss_with_dropout", loss_with_dropout()},
                              {"next_random_number", at::rand({})}});
}

/// Each step has 40 rows in six parts, of which some are empty. The weights never move.
void probe_parts(const Paths& paths) {
  const headwise::ProcessGroup group;
  constexpr std::int64_t kSteps = 20;
  const at::Generator seeded = at::make_generator<at::CPUGeneratorImpl>(0);
  const at::Tensor rows = at::randn({kSteps, 40, 5}, seeded);
  const at::Tensor cuts =
      std::get<0>(at::randint(-5, 45, {kSteps, 5}, seeded, at::kLong).clamp(0, 40).sort(1));
  const auto model = std::make_shared<torch::nn::Module>();
  const at::Tensor weight = model->register_parameter("weight", at::randn({5, 3}, seeded));
  const auto loss_of = [&](const at::Tensor& x) { return x.mm(weight).logsumexp(1).mean(); };
  const auto part = [&](std::int64_t batch) {
    return rows[batch / 6].tensor_split(cuts[batch / 6])[batch % 6];
  };
  const headwise::Objective objective{
      .model = model,
      .loss = [&](std::int64_t batch) { return loss_of(part(batch)); },
      .targets = [&](std::int64_t batch) { return at::scalar_tensor(part(batch).size(0)); }};
  const headwise::TrainOptions options{
      .steps = kSteps, .accumulation = 6 / group.count(), .learning_rate = 0, .clip = 0};
  std::vector<at::Tensor> actual;
  std::vector<at::Tensor> expected;
  headwise::Trainer(objective, options, {paths[0]}).run([&](const headwise::StepReport& report) {
    const at::Tensor whole = loss_of(rows[report.step - 1]);
    actual.push_back(at::cat({at::full({1}, report.loss), weight.grad().flatten()}));
    expected.push_back(
        at::cat({whole.view(1), torch::autograd::grad({whole}, {weight})[0].flatten()}));
    return true;
  });
  headwise::save_safetensors(
      c10::str(paths[0].string(), '.', group.rank()),
      {{"actual", at::stack(actual)}, {"expected", at::stack(expected)}, {"cuts", cuts}});
}

void probe_rows(const Paths& paths) {
  for (const std::filesystem::path& path : paths) {
    headwise::io::Json result;
    try {
      const headwise::Table table = headwise::read_table(path, headwise::Task::Pairs);
      for (const headwise::Table::Row row : table.rows()) {
        result.push_back(std::array{row.input, row.answer});
      }
    } catch (const c10::Error& error) {
      result = error.msg();
    }
    std::cout << result.dump(-1, ' ', /*ensure_ascii=*/true) << '\n';
  }
}

void probe_tokenizer(const Paths& paths) {
  const auto tokenizer = headwise::load_tokenizer(paths[0]);
  headwise::StateDict results;
  for (const auto& [name, text] : headwise::load_safetensors_metadata(paths[1])) {
    results[name] = at::tensor(tokenizer->encode(text));
  }
  headwise::save_safetensors(paths[2], results);
}

void probe_beams(const Paths& paths) {
  const headwise::LanguageModel model = headwise::load_language_model(paths[0]);
  auto sizes = headwise::load_safetensors_metadata(paths[1]);
  headwise::StateDict rows = headwise::load_safetensors(paths[1]);
  std::vector<std::vector<std::int64_t>> prompts;
  for (const auto& [name, row] : rows) {
    prompts.emplace_back(row.data_ptr<std::int64_t>(), row.data_ptr<std::int64_t>() + row.numel());
  }
  const auto written = headwise::beam_search(
      model.transformer, prompts,
      {std::stoll(sizes["beams"]), std::stoll(sizes["tokens"]), model.end_tokens});
  for (auto next = written.begin(); auto& [name, row] : rows) {
    row = at::tensor(*next++);
  }
  headwise::save_safetensors(paths[2], rows);
}

void probe_model(const Paths& paths) {
  headwise::LanguageModel model = headwise::load_language_model(paths[0]);
  const std::string prompt = headwise::load_safetensors_metadata(paths[1]).at("prompt");
  const at::Tensor tokens = at::tensor(model.encode_prompt(prompt)).unsqueeze(0);
  headwise::save_safetensors(
      paths[2], {{"logits", model.transformer(tokens)},
                 {"weights", at::stack(model.transformer->attention_weights(tokens))}});
}

void probe_batch(const Paths& paths) {
  headwise::Transformer model = headwise::load_language_model(paths[0]).transformer;
  headwise::StateDict x = headwise::load_safetensors(paths[1]);
  headwise::StateDict results{{"logits", model->forward(x["tokens"], x["key_mask"], x["answer"])}};
  for (const at::Tensor& each : model->attention_weights(x["tokens"], x["key_mask"], x["answer"])) {
    results[c10::str("weights.", results.size() - 1)] = each;
  }
  headwise::save_safetensors(paths[2], results);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string mode = argc > 1 ? argv[1] : "";
  const Paths paths(argv + std::min(argc, 2), argv + argc);
  if (mode == "fused" && paths.size() == 4) {
    probe_module<headwise::MultiHeadAttention>(paths);
  } else if (mode == "per-head" && paths.size() == 4) {
    probe_module<headwise::PerHeadMultiHeadAttention>(paths);
  } else if (mode == "tensors" && paths.size() == 2) {
    headwise::save_safetensors(paths[1], headwise::load_tensors(paths[0]));
  } else if (mode == "load" && paths.size() == 3) {
    probe_loading(paths);
  } else if (mode == "tokenize" && paths.size() == 3) {
    probe_tokenizer(paths);
  } else if (mode == "ranks" && paths.size() == 1) {
    probe_ranks(paths);
  } else if (mode == "parts" && paths.size() == 1) {
    probe_parts(paths);
  } else if (mode == "rows") {
    probe_rows(paths);
  } else if (mode == "model" && paths.size() == 3) {
    probe_model(paths);
  } else if (mode == "beams" && paths.size() == 3) {
    probe_beams(paths);
  } else if (mode == "batch" && paths.size() == 3) {
    probe_batch(paths);
  } else {
    TORCH_CHECK(mode == "train" && paths.size() == 2, "unknown arguments; see probe.cpp");
    probe_training(paths);
  }
  return 0;
} catch (const c10::Error& error) {
  std::cerr << error.msg() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
