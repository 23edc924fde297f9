#include <ATen/Context.h>
#include <malloc.h>

#include <csignal>
#include <iostream>
#include <set>

#include "gpu/runtime.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/progress.h"
#include "program/run_summary.h"
#include "program/table.h"
#include "tasks/recipe.h"

namespace headwise::program {
namespace {

namespace fs = std::filesystem;

volatile std::sig_atomic_t stop_signal = 0;

/// The first Ctrl-C or SIGTERM stops the run after its step; a second one ends the process.
void catch_stop_signals() {
  struct sigaction action{};
  action.sa_handler = [](int signal) { stop_signal = signal; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

/// Every step frees and allocates the same tensors; returning them would cost page faults.
void keep_freed_memory() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // the most that glibc allows
  mallopt(M_TRIM_THRESHOLD, INT32_MAX);
  mallopt(M_MXFAST, 0);  // or each large allocation first merges all the small free ones
}

fs::path find_recipe(const std::string& name) {
  if (fs::exists(name) && !fs::is_directory(name)) {
    return name;
  }
  const fs::path shipped =
      fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "share/headwise/models";
  std::set<std::string> names;
  std::error_code no_such_folder;
  for (const auto& entry : fs::directory_iterator(shipped, no_such_folder)) {
    if (entry.path().stem() == name || entry.path().filename() == name) {
      return entry.path();
    }
    names.insert(entry.path().stem().string());
  }
  TORCH_CHECK(false, "the recipe '", name, "' is not a file, nor one of: ", c10::Join(", ", names));
}

class TrainCommand {
 public:
  void declare(CLI::App& parser) {
    parser.add_option(
        "recipe", recipe_,
        "A JSON file, or the name of one in models/; with --init, fine-tune by default");
    parser
        .add_option("--init", base_directory_,
                    "Starts from this model, trained here or from Hugging Face")
        ->type_name("DIR");
    parser.add_option("--text", texts_, "Text to learn: files, folders, or - for standard input")
        ->type_name("PATH");
    parser.add_option("--encoding", encoding_, "The encoding of files with no byte order mark")
        ->needs("--text");
    parser.add_option("--out", directory_, "The run's directory")->type_name("DIR")->required();
    parser.add_option("--set", settings_, "Overrides any field of the recipe")
        ->type_name("KEY=VALUE");
    for (const char* name : {"steps", "seed", "attention"}) {
      const std::string field = name;
      parser
          .add_option_function<std::string>(
              "--" + field, [this, field](const std::string& value) { shortcuts_[field] = value; },
              "Short for --set " + field + "=...")
          ->type_name(field == "attention" ? "fused|per-head" : "N");
    }
    parser.add_flag("--resume", run_.resume, "Continues the run in DIR, if there is one");
    add_count(parser, "--save-every", run_.save_every, "Steps between checkpoints; 0 for none", 0);
    machine_.declare(parser);
    add_backend(parser, backend_);
    parser.add_option("--dtype", type_, "auto is bfloat16 on a GPU that has it, else float32")
        ->check(CLI::IsMember({"auto", "float32", "bfloat16"}))
        ->capture_default_str();
    parser.add_flag("--cuda-graph", run_.cuda_graph, "Replays the step as a CUDA graph");
  }

  void run() {
    const at::Device device = machine_.apply();
    const auto [data, model] = base_directory_.empty() ? from_scratch(device) : from_base(device);
    run_.bfloat16 = type_ == "auto" ? gpu::has_bfloat16(device) : type_ == "bfloat16";
    backend_ = use_backend(model.transformer, backend_, run_.bfloat16 ? at::kBFloat16 : at::kFloat);
    const Recipe& recipe = model.recipe;
    const std::vector<at::Tensor> initial_matrices = attention_matrices(model.transformer);

    keep_freed_memory();
    at::globalContext().setAllowTF32CuBLAS(true);
    run_.directory = directory_;
    catch_stop_signals();
    Trainer trainer(language_objective(model, data), recipe.train, run_);
    print_start(model, trainer, device);

    if (!train_with_progress(trainer, recipe.train, data->sequence_length())) {
      std::cout << "Stopped and saved at step " << trainer.steps_done()
                << ". Add --resume to continue.\n";
      throw CLI::RuntimeError(128 + stop_signal);
    }
    if (!trainer.history().empty()) {
      use_backend(model.transformer, Backend::Auto);  // the samples are drawn in float32
      print_run_summary(model, *data, trainer.history().back(), initial_matrices);
    }
    std::cout << "\nThe model, metrics.jsonl and loss.svg are in " << directory_ << '\n';
  }

 private:
  using Start = std::pair<std::shared_ptr<const Dataset>, LanguageModel>;

  Start from_scratch(at::Device device) const {
    TORCH_CHECK(!recipe_.empty(), "name a recipe, such as reverse or char-small, or give --init");
    const Recipe recipe = overridden(read_recipe(find_recipe(recipe_)));
    const std::shared_ptr<const Dataset> data = load_data(recipe, nullptr, device);
    return {data, new_language_model(recipe, *data, device)};
  }

  /// The base gives the architecture; the recipe's context only limits the sequences' length.
  Start from_base(at::Device device) {
    recipe_ = recipe_.empty() ? "fine-tune" : recipe_;
    const LanguageModel base = load_language_model(base_directory_);
    const TransformerOptions& architecture = base.recipe.model;
    const Recipe written = tasks::read_recipe_over({.model = {.attention = architecture.attention}},
                                                   find_recipe(recipe_));
    Recipe recipe = tasks::with_architecture(written, architecture);
    recipe.model.context = std::min(written.model.context, architecture.context);
    recipe = overridden(recipe);
    Recipe allowed = tasks::with_architecture(recipe, architecture);
    allowed.model.context = std::min(recipe.model.context, architecture.context);
    TORCH_CHECK(tasks::to_json(recipe) == tasks::to_json(allowed),
                "with --init the architecture is that of ", base_directory_,
                ": only model.dropout, model.attention and a model.context of up to ",
                base.recipe.model.context, " can be set");
    if (recipe.data.task == Task::Text && recipe.data.length == 0) {
      recipe.data.length = recipe.model.context;
    }
    const std::shared_ptr<const Dataset> data = load_data(recipe, base.tokenizer, device);
    return {data, model_to_fine_tune(base, recipe, *data, device)};
  }

  Recipe overridden(Recipe recipe) const {
    for (const std::string& setting : settings_) {
      const std::size_t equals = setting.find('=');
      TORCH_CHECK(equals != std::string::npos, "--set takes KEY=VALUE, but got '", setting, "'");
      recipe.set(setting.substr(0, equals), setting.substr(equals + 1));
    }
    for (const auto& [field, value] : shortcuts_) {
      recipe.set(field, value);
    }
    return recipe;
  }

  std::shared_ptr<const Dataset> load_data(const Recipe& recipe,
                                           const std::shared_ptr<const Tokenizer>& tokenizer,
                                           at::Device device) const {
    if (recipe.data.task != Task::Text) {
      TORCH_CHECK(texts_.empty(), "the recipe ", recipe_,
                  " generates its data, so it takes no --text");
      return generated_dataset(recipe.data, recipe.model, device);
    }
    TORCH_CHECK(!texts_.empty(), "the recipe ", recipe_,
                " learns from a text; give one with --text");
    const Corpus corpus = read_corpus({texts_.begin(), texts_.end()}, encoding_);
    return text_dataset(tokenizer ? retokenize(corpus, tokenizer) : corpus, recipe.data,
                        recipe.model, device);
  }

  void print_start(const LanguageModel& model, const Trainer& trainer, at::Device device) const {
    std::cout << "Training on " << describe(device) << ", "
              << (run_.bfloat16 ? "bfloat16" : "float32") << ", " << backend_name(backend_)
              << " backend" << (run_.cuda_graph ? ", CUDA graph" : "") << ": "
              << fixed(model.recipe.model.parameter_count(), 0) << " parameters, "
              << model.tokenizer->size() << " tokens in the vocabulary\n";
    if (!base_directory_.empty()) {
      std::cout << "The architecture, tokenizer and first weights are those of " << base_directory_
                << '\n';
    }
    if (trainer.steps_done() > 0) {
      std::cout << "Resuming after step " << trainer.steps_done() << '\n';
    }
    if (const auto earlier = trainer.earlier_steps()) {
      std::cout << "train.steps was " << *earlier << " and is now " << model.recipe.train.steps
                << "; the learning rate follows the new length\n";
    }
    std::cout.flush();
  }

  static bool train_with_progress(Trainer& trainer, const TrainOptions& options,
                                  std::int64_t sequence_length) {
    ProgressDisplay display(options.steps, options.batch * options.accumulation * sequence_length);
    return trainer.run([&](const StepReport& report) {
      display.show(report);
      return stop_signal == 0;
    });
  }

  std::string recipe_;
  std::string base_directory_;
  std::vector<std::string> texts_;
  std::string encoding_;
  std::string directory_;
  std::vector<std::string> settings_;
  std::map<std::string, std::string> shortcuts_;
  std::string type_ = "auto";
  MachineFlags machine_;
  Backend backend_ = Backend::Auto;
  RunOptions run_;
};

}  // namespace

void add_train_command(CLI::App& app) {
  add_command<TrainCommand>(
      app, "train", "Trains a small transformer from a recipe",
      "  headwise train reverse --out runs/reverse\n"
      "  headwise train char-fast --text book.txt --out runs/book --set layers=3");
}

}  // namespace headwise::program
