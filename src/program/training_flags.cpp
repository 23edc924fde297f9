#include "program/training_flags.h"

#include <ATen/Context.h>
#include <malloc.h>

#include <iostream>

#include "gpu/runtime.h"
#include "io/checksum.h"
#include "program/outputs.h"
#include "program/progress.h"
#include "program/run_summary.h"
#include "program/shipped_recipes.h"
#include "program/table.h"
#include "program/text_flags.h"
#include "program/tuning.h"
#include "tasks/evaluation.h"
#include "tasks/recipe.h"
#include "tasks/unseen.h"
#include "train/checkpoint.h"
#include "train/metrics.h"
#include "train/ranks/launch.h"
#include "train/step.h"
#include "train/stop_signals.h"

namespace headwise::program {
namespace {

namespace fs = std::filesystem;

/// Every step frees and allocates the same tensors; returning them would cost page faults.
void keep_freed_memory() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // the most that glibc allows
  mallopt(M_TRIM_THRESHOLD, INT32_MAX);
  mallopt(M_MXFAST, 0);  // or each large allocation first merges all the small free ones
}

/// In the notes of a run whose table was read by today's rules.
constexpr const char* kColumnsNote = "columns";

/// `read()`, whose refusal of an encoding also says what that means for a run that `resumes`.
template <class Read>
auto with_advice_on_resuming(bool resumes, const Read& read) {
  try {
    return read();
  } catch (const c10::Error& error) {
    const bool is_of_encoding = error.msg().find("--encoding") != std::string::npos;
    TORCH_CHECK(!resumes || !is_of_encoding, error.msg(),
                ". The run resumes once --encoding names the one that it began with");
    throw;
  }
}

Recipe overridden(Recipe recipe, const Settings& settings) {
  for (const auto& [key, value] : settings) {
    recipe.set(key, value);
  }
  return recipe;
}

/// How many of the recipe's fields had another value in the run.
std::int64_t differences(const Recipe& recipe, const Identity& run) {
  std::int64_t count = 0;
  for (const char* section : {"data", "model", "train"}) {
    for (const auto& [key, value] : tasks::fields_in(section, recipe)) {
      count += run.contains(key) && run.at(key) != value ? 1 : 0;
    }
  }
  return count;
}

/// Gives the base model a token for each character that it lacks.
Corpus in_tokens_of(LanguageModel& base, const Corpus& corpus) {
  if (const Unseen unseen = tasks::unseen_characters(corpus, *base.tokenizer); !unseen.empty()) {
    std::cout << "New tokens for the characters that the base model never saw: " << list_of(unseen)
              << '\n';
    base = tasks::with_tokens_for(base, unseen);
  }
  return retokenize(corpus, base.tokenizer);
}

std::function<void(double)> progress_of_evaluation() {
  return [show = occasional_progress("of the held-out data scored"),
          prints = train::Launch::from_environment().rank == 0](double done) {
    if (prints) {
      show(done);
    }
    if (done < 1) {
      train::stop_if_signalled();
    }
  };
}

}  // namespace

std::pair<std::string, std::string> key_and_value(const std::string& setting, const char* flag) {
  const std::size_t equals = setting.find('=');
  TORCH_CHECK(equals != std::string::npos, flag, " takes KEY=VALUE, but got '", setting, "'");
  return {setting.substr(0, equals), setting.substr(equals + 1)};
}

void TrainingFlags::declare(CLI::App& parser, const std::string& help_for_out) {
  parser.add_option(
      "recipe", recipe_,
      "A JSON file, or the name of one in models/; with --init, fine-tune by default");
  parser
      .add_option("--init", base_directory_,
                  "Starts from this model, trained here or from Hugging Face")
      ->type_name("DIR");
  parser.add_option("--text", texts_, "Text to learn: files, folders, or - for standard input")
      ->type_name("PATH");
  parser.add_option("--encoding", encoding_, "The encoding of files with no byte order mark");
  table_flags_.declare(parser);
  parser.add_option("--out", directory_, help_for_out)->type_name("DIR")->required();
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
  parser
      .add_option("--dtype", type_,
                  "auto is float32 on a CPU, bfloat16 from Ampere on, and else float16")
      ->check(CLI::IsMember({"auto", "float32", "bfloat16", "float16"}))
      ->capture_default_str();
  parser.add_flag_function(
      "--cuda-graph,!--no-cuda-graph",
      [this](std::int64_t count) {
        TORCH_CHECK(count != 0, "give --cuda-graph or --no-cuda-graph, not both");
        cuda_graph_ = count > 0;
      },
      "Insists on replaying the step as a CUDA graph, or forbids it; by default a GPU tries to");
}

void TrainingFlags::begin() {
  TORCH_CHECK(encoding_.empty() || !texts_.empty() || table_flags_.is_given(),
              "--encoding requires --text or --data");
  device_ = machine_.apply();
  run_.directory = directory_;
  run_.keep_best = true;
  run_.stop_on_signals = true;
  continued_ = run_.resume ? directory_ : "";
  run_.bfloat16 = type_ == "auto" ? gpu::has_bfloat16(device_) : type_ == "bfloat16";
  run_.float16 = type_ == "auto" ? device_.is_cuda() && !run_.bfloat16 : type_ == "float16";
  run_.cuda_graph = cuda_graph_.value_or(device_.is_cuda());
  run_.graph_is_optional = run_.cuda_graph && !cuda_graph_.has_value();
  // TF32 rounds no more than either 16-bit type does.
  at::globalContext().setAllowTF32CuBLAS(run_.bfloat16 || run_.float16);
  if (base_directory_.empty()) {
    TORCH_CHECK(!recipe_.empty(), "name a recipe, such as reverse or char-small, or give --init");
    const fs::path file = find_recipe(recipe_);
    written_ = read_recipe(file);
    if (run_.resume) {
      keep_edition_of_run(file);
    }
    return;
  }
  TORCH_CHECK(!is_same_file(base_directory_, directory_) &&
                  !is_same_file(base_directory_, run_.directory / train::kBestFolder),
              "the run would overwrite the model in ", base_directory_,
              " that it starts from; choose another --out");
  // The base gives the architecture; the recipe's context only limits the sequences' length.
  recipe_ = recipe_.empty() ? "fine-tune" : recipe_;
  const TransformerOptions& architecture =
      base_.emplace(load_language_model(base_directory_)).recipe.model;
  base_identity_ = "the one with checksum " + io::checksum_of(base_->transformer->state_dict());
  const Recipe own = tasks::read_recipe_over({.model = {.attention = architecture.attention}},
                                             find_recipe(recipe_));
  written_ = tasks::with_architecture(own, architecture);
  written_.model.context = std::min(own.model.context, architecture.context);
}

void TrainingFlags::keep_edition_of_run(const fs::path& recipe_file) {
  for (const fs::path& file : earlier_editions(recipe_file)) {
    const Identity run = train::facts_of_run(directory_).identity;
    const Recipe earlier = read_recipe(file);
    if (differences(overridden(earlier, settings()), run) < differences(recipe(), run)) {
      std::cout << "The run began with an earlier edition of its recipe, and keeps it: "
                << printable(file.string()) << '\n';
      written_ = earlier;
    }
  }
}

Settings TrainingFlags::settings() const {
  Settings all;
  for (const std::string& setting : settings_) {
    all.push_back(key_and_value(setting, "--set"));
  }
  all.insert(all.end(), shortcuts_.begin(), shortcuts_.end());
  return all;
}

Recipe TrainingFlags::recipe(const Settings& more) const {
  Recipe recipe = overridden(overridden(written_, settings()), more);
  if (!base_) {
    return recipe;
  }
  const TransformerOptions& architecture = base_->recipe.model;
  Recipe allowed = tasks::with_architecture(recipe, architecture);
  allowed.model.context = std::min(recipe.model.context, architecture.context);
  TORCH_CHECK(tasks::to_json(recipe) == tasks::to_json(allowed),
              "with --init the architecture is that of ", base_directory_,
              ": only model.dropout, model.attention and a model.context of up to ",
              architecture.context, " can be set");
  if (recipe.data.task == Task::Text && recipe.data.length == 0) {
    recipe.data.length = recipe.model.context;
  }
  return recipe;
}

std::shared_ptr<const Dataset> TrainingFlags::data_for(const Recipe& recipe) {
  TORCH_CHECK(!table_flags_.is_given(), "the recipe ", recipe_,
              " takes no --data; pairs and labels do");
  if (recipe.data.task != Task::Text) {
    TORCH_CHECK(texts_.empty(), "the recipe ", recipe_,
                " generates its data, so it takes no --text");
    return generated_dataset(recipe.data, recipe.model, device_);
  }
  TORCH_CHECK(!texts_.empty(), "the recipe ", recipe_, " learns from a text; give one with --text");
  if (!corpus_) {
    Identity stored = continued_run().identity;
    Corpus corpus = with_advice_on_resuming(!stored.empty(), [&] {
      return read_texts(texts_, encoding_, directory_, std::cout, stored[tasks::kTextKey]);
    });
    if (continued_ != directory_ && !continued_.empty() && !stored.contains(tasks::kFilesKey)) {
      corpus.files.clear();  // a sweep's new runs hold out what its first one did
    }
    corpus_ = base_ ? in_tokens_of(*base_, corpus) : corpus;
  }
  return text_dataset(*corpus_, recipe.data, recipe.model, device_);
}

tasks::RowPlan TrainingFlags::plan_for(const Recipe& recipe) {
  TORCH_CHECK(!base_, "--init is for a text or a generated task, and not for a table");
  TORCH_CHECK(table_flags_.is_given(), "the recipe ", recipe_,
              " learns from a table; give one with --data");
  if (!table_) {
    const train::RunFacts run = continued_run();
    const bool may_have_guessed = !run.identity.empty() && !run.notes.contains(kColumnsNote);
    table_ = with_advice_on_resuming(!run.identity.empty(), [&] {
      return table_flags_.read_to_train(
          encoding_, recipe.data.task,
          may_have_guessed ? tasks::StoredTable::of(continued_) : std::nullopt);
    });
    std::cout << table_->report;
  }
  tasks::RowPlan plan = tasks::plan_for(recipe, table_->table, device_);
  plan.model.columns = table_->columns;
  return plan;
}

train::RunFacts TrainingFlags::continued_run() const {
  return continued_.empty() ? train::RunFacts() : train::facts_of_run(continued_);
}

void TrainingFlags::check_comparable(const Recipe& recipe, const std::string& folder) const {
  const fs::path directory = run_.directory / folder;
  const train::RunFacts run = train::facts_of_run(directory);
  if (run.identity.empty()) {
    return;
  }
  Identity before = run.identity;
  before.insert({{"train.steps", c10::str(run.progress.planned_steps)}});
  before.insert(run.notes.begin(), run.notes.end());
  Identity now = tasks::fields_in("train", recipe);
  now["type"] = type_name(train::autocast_type(run_).value_or(at::kFloat));
  for (const auto& [key, value] : now) {
    TORCH_CHECK(!before.contains(key) || before[key] == value,
                "only equal runs can share a sweep, but in ", directory.string(), " ", key, " was ",
                before[key], " and is now ", value, "; choose another directory");
  }
  TORCH_CHECK(!run.progress.was_replanned,
              "only equal runs can share a sweep, but the length or the learning rate of ",
              directory.string(), " was changed on the way; move it away, and it is trained again");
  const std::vector<StepReport> history = train::read_metrics(directory / train::kMetricsFile);
  TORCH_CHECK(std::ssize(history) >= run.progress.step, "the run in ", directory.string(),
              " is damaged: its ", train::kMetricsFile, " has ", history.size(), " of ",
              run.progress.step, " steps; move the run away, and it is trained again");
}

void TrainingFlags::check(const Recipe& recipe) {
  if (tasks::learns_rows(recipe)) {
    plan_for(recipe);
    return;
  }
  TransformerOptions model = recipe.model;
  model.vocab_size = data_for(recipe)->tokenizer()->size();
  model.check();
  recipe.train.check();
}

Training TrainingFlags::prepare(const Recipe& recipe, const std::string& folder) {
  RunOptions run = run_;
  if (!folder.empty()) {
    run.directory /= folder;
    run.resume = true;
  }
  Training training = tasks::learns_rows(recipe) ? prepare_row_model(recipe, run)
                                                 : prepare_language_model(recipe, run);
  training.objective.identity[train::kBaseModelKey] = base_identity_;
  training.run.notes = {{"device", device_.is_cuda() ? gpu::properties(device_).name : "cpu"},
                        {"backend", std::string(backend_name(training.backend))},
                        {"type", type_name(train::autocast_type(run).value_or(at::kFloat))}};
  if (table_ && !table_->is_as_stored) {
    training.run.notes[kColumnsNote] = io::Json(table_->columns).dump();
  }
  keep_freed_memory();
  return training;
}

Backend TrainingFlags::settle_backend(const Transformer& model, const RunOptions& run,
                                      std::int64_t length, bool padded) {
  const at::ScalarType type = train::autocast_type(run).value_or(at::kFloat);
  const auto use = [&](Backend asked) { return use_backend(model, asked, type, length, padded); };
  if (!device_.is_cuda()) {
    return use(backend_);
  }
  const bool may_use_the_kernel =
      type != at::kFloat && (backend_ == Backend::Auto || backend_ == Backend::Flash);
  if (may_use_the_kernel && !std::exchange(has_tuned_, true)) {
    tune_if_new(device_);
  }
  // Backends round, and drop weights, in different ways.
  if (backend_ == Backend::Auto && run.resume) {
    auto notes = train::facts_of_run(run.directory).notes;
    try {
      if (notes["device"] == gpu::properties(device_).name) {
        return use(parse_backend(notes["backend"]));
      }
    } catch (const c10::Error& error) {
      TORCH_WARN("the run cannot keep the backend that it began with: ", error.msg());
    }
  }
  return use(use(backend_));
}

Training TrainingFlags::prepare_language_model(const Recipe& recipe, const RunOptions& run) {
  const std::shared_ptr<const Dataset> data = data_for(recipe);
  const LanguageModel model = base_ ? model_to_fine_tune(*base_, recipe, *data, device_)
                                    : new_language_model(recipe, *data, device_);
  Objective objective = tasks::language_objective(model, data, progress_of_evaluation());
  return {model.recipe,
          std::move(objective),
          run,
          settle_backend(model.transformer, run, data->sequence_length(), /*padded=*/false),
          c10::str(fixed(model.recipe.model.parameter_count(), 0), " parameters, ",
                   model.tokenizer->size(), " tokens in the vocabulary"),
          data->sequence_length(),
          [=, initial = attention_matrices(model.transformer)](const StepReport& last) {
            use_backend(model.transformer, Backend::Auto);  // the samples are drawn in float32
            print_run_summary(model, *data, last, initial);
          }};
}

Training TrainingFlags::prepare_row_model(const Recipe& recipe, const RunOptions& run) {
  tasks::RowPlan plan = plan_for(recipe);
  Objective objective =
      tasks::row_objective(plan, device_, run.directory, progress_of_evaluation());
  const tasks::RowModel& model = plan.model;
  const Backend backend =
      settle_backend(model.network->encoder, run, plan.mean_tokens, /*padded=*/true);
  model.network->set_backend(device_.is_cuda() ? backend : backend_);
  return {model.recipe,
          std::move(objective),
          run,
          backend,
          sizes_of(plan),
          plan.mean_tokens,
          [held_out = plan.rows.held_out, directory = run.directory](const StepReport& last) {
            print_run_summary(tasks::load_row_model(directory), held_out, last);
          }};
}

}  // namespace headwise::program
