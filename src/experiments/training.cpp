#include "experiments/training.h"

#include <ATen/Context.h>

#include "experiments/stored_run.h"
#include "gpu/runtime.h"
#include "io/checksum.h"
#include "model/stack.h"
#include "os/memory.h"
#include "recipe/fields.h"
#include "text/pieces.h"
#include "text/unicode.h"
#include "train/precision.h"

namespace headwise::experiments {
namespace {

namespace fs = std::filesystem;

bool is_own_file(const std::string& name) { return fs::exists(name) && !fs::is_directory(name); }

fs::path find_recipe(const std::string& name, const fs::path& shipped) {
  if (is_own_file(name)) {
    return name;
  }
  std::set<std::string> names;
  std::error_code no_such_folder;
  for (const fs::path& file : fs::directory_iterator(shipped, no_such_folder)) {
    if (file.stem() == name || file.filename() == name) {
      return file;
    }
    names.insert(file.stem());
  }
  TORCH_CHECK(false, "the recipe '", name, "' is not a file, nor one of: ", c10::Join(", ", names));
}

/// What a recipe for `base` may leave out.
Recipe defaults_for(const LanguageModel& base) {
  const auto tokens_of = [](const Tokenizer& tokenizer) {
    return text::as_pieces(tokenizer)->cut() == Cut::Characters ? Tokens::Characters
                                                                : Tokens::Words;
  };
  Recipe defaults{.model = {.attention = base.recipe.model.attention}};
  const DataOptions& data = base.recipe.data;
  defaults.data.input_tokens = data.is_table() ? tokens_of(*base.tokenizer) : Tokens::Auto;
  defaults.data.answer_tokens = data.task == Task::Pairs ? tokens_of(base.written()) : Tokens::Auto;
  return defaults;
}

/// The base gives the architecture. The recipe's context only limits the sequences' length.
Recipe with_architecture(Recipe recipe, TransformerOptions base) {
  base.dropout = recipe.model.dropout;
  base.attention = recipe.model.attention;
  base.context = recipe.model.context > 0 ? std::min(recipe.model.context, base.context) : 0;
  recipe.model = base;
  return recipe;
}

Unseen added_to(const Tokenizer& base, const Tokenizer& tokenizer) {
  Unseen added;
  for (std::int64_t token = base.size(); token < tokenizer.size(); ++token) {
    added[tokenizer.decode(token)] = 1;
  }
  return added;
}

}  // namespace

TrainingPlan::TrainingPlan(TrainingRequest request)
    : request_(std::move(request)),
      source_(request_.data, request_.run.directory, request_.say),
      continued_(request_.run.resume ? request_.run.directory : "") {
  RunOptions& run = request_.run;
  const at::Device device = request_.device;
  run.keep_best = run.stop_on_signals = true;
  run.bfloat16 = request_.type ? request_.type == at::kBFloat16 : gpu::has_bfloat16(device);
  run.float16 = request_.type ? request_.type == at::kHalf : device.is_cuda() && !run.bfloat16;
  run.cuda_graph = request_.cuda_graph.value_or(device.is_cuda());
  run.graph_is_optional = run.cuda_graph && !request_.cuda_graph.has_value();
  // TF32 rounds no more than either 16-bit type does.
  at::globalContext().setAllowTF32CuBLAS(run.bfloat16 || run.float16);
  if (const std::string& base = request_.base; !base.empty()) {
    TORCH_CHECK(!io::is_same_file(base, run.directory) &&
                    !io::is_same_file(base, run.directory / train::kBestFolder),
                "the run would overwrite the model in ", base,
                " that it starts from; choose another --out");
    base_ = std::make_unique<LanguageModel>(load_language_model(base));
    base_identity_ = "the one with checksum " + io::checksum_of(base_->transformer->state_dict());
  }
  written_ = written_recipe();
  written_ = base_ ? with_architecture(written_, base_->recipe.model) : written_;
}

/// A shipped recipe may improve, so a run goes on with the one that it stored. A user's own file is
/// read again, since an edit of it is meant.
Recipe TrainingPlan::written_recipe() {
  train::RunFacts run = continued_.empty() ? train::RunFacts() : train::facts_of_run(continued_);
  std::string& name = request_.recipe;
  const bool is_named = !name.empty();
  if (!is_named && base_) {
    const Recipe& own = base_->recipe;
    name = own.data.is_table() ? recipe::to_json(own)["data"]["task"] : "fine-tune";
  }
  TORCH_CHECK(!name.empty() || !run.identity.empty(),
              "name a recipe, such as reverse or char-small, or give --init");
  Recipe named = name.empty() ? Recipe()
                              : read_recipe(find_recipe(name, request_.shipped),
                                            base_ ? defaults_for(*base_) : Recipe());
  if (run.identity.empty() || (is_named && is_own_file(name))) {
    return named;
  }
  Recipe stored = stored_recipe(run, named);
  const std::string& own_name = run.notes[kRecipeNameNote];
  if (is_named && (own_name.empty() ? stored.data.task != named.data.task
                                    : fs::path(own_name).stem() != fs::path(name).stem())) {
    return named;  // and the trainer refuses it if it differs
  }
  name = is_named ? name : own_name;
  if (base_ && stored.data.task == Task::Text) {  // as it was asked for
    stored.model.context = std::exchange(stored.data.length, 0);
  }
  const auto asked = [&](const Recipe& recipe) {
    return recipe::to_json(recipe::with_settings(recipe, request_.settings));
  };
  if (is_named && asked(stored) != asked(named)) {
    request_.say("The run goes on with the recipe that it stored");
  }
  return stored;
}

Recipe TrainingPlan::recipe(const Settings& more) const {
  Settings all = request_.settings;
  all.insert(all.end(), more.begin(), more.end());
  Recipe recipe = recipe::with_settings(written_, all);
  if (!base_) {
    return recipe;
  }
  const TransformerOptions& architecture = base_->recipe.model;
  TORCH_CHECK(recipe.data.head() == architecture.head, "the model in ", request_.base, " is for ",
              recipe::to_json(base_->recipe)["data"]["task"], ", and the recipe for ",
              recipe::to_json(recipe)["data"]["task"]);
  TORCH_CHECK(recipe.model == with_architecture(recipe, architecture).model,
              "with --init the architecture is that of ", request_.base,
              ": only model.dropout, model.attention and a model.context of up to ",
              architecture.context, " can be set");
  if (recipe.data.task == Task::Text && recipe.data.length == 0) {
    recipe.data.length = recipe.model.context;
  }
  return recipe;
}

void TrainingPlan::check(const Recipe& recipe) {
  recipe_for(recipe, *source_.to_train(recipe, base_.get(), continued_, request_.device),
             request_.device);
}

Training TrainingPlan::prepare(const Recipe& recipe, const std::string& folder) {
  const at::Device device = request_.device;
  Training training{.data = source_.to_train(recipe, base_.get(), continued_, device),
                    .run = request_.run};
  auto& [model, data, objective, run, backend] = training;
  if (!folder.empty()) {
    run.directory /= folder;
    run.resume = true;
  }
  model = base_ ? model_to_fine_tune(*base_, recipe, *data, device)
                : new_language_model(recipe, *data, device);
  if (base_) {
    Unseen added = added_to(*base_->tokenizer, *model.tokenizer);
    added.merge(added_to(base_->written(), model.written()));
    request_.say("The architecture, tokenizer and first weights are those of " + request_.base +
                 (added.empty() ? "" : ", with new tokens for " + text::list_of(added)));
  }
  objective = language_objective(model, data, request_.on_scoring);
  objective.identity[train::kBaseModelKey] = base_identity_;
  backend = settle_backend(training);
  run.notes.insert(
      {{kRecipeNote, recipe::to_json(model.recipe).dump()},
       {kRecipeNameNote, text::valid_utf8(fs::path(request_.recipe).filename().string())},
       {"device", device.is_cuda() ? gpu::properties(device).name : "cpu"},
       {"backend", std::string(backend_name(backend))},
       {"type", train::type_name(train::type_of(run))}});
  run.notes.merge(Identity(source_.notes()));
  os::keep_freed_memory();
  return training;
}

/// On a GPU a run has one backend for all its calls, which the profile chooses when the run begins.
Backend TrainingPlan::settle_backend(const Training& training) {
  const at::ScalarType type = train::type_of(training.run);
  const Backend asked = request_.backend;
  const auto use = [&](Backend backend) {
    return use_backend(training.model, backend, type, training.data->sequence_length);
  };
  if (!request_.device.is_cuda()) {
    return use(asked);
  }
  if (type != at::kFloat && request_.tune) {
    std::exchange(request_.tune, {})();
  }
  // Backends round, and drop weights, in different ways.
  if (asked == Backend::Auto && training.run.resume) {
    auto notes = train::facts_of_run(training.run.directory).notes;
    try {
      if (notes["device"] == gpu::properties(request_.device).name) {
        return use(parse_backend(notes["backend"]));
      }
    } catch (const c10::Error& error) {
      TORCH_WARN("the run cannot keep the backend that it began with: ", error.msg());
    }
  }
  return use(use(asked));
}

std::string sizes_of(const Training& training) {
  const auto pieces = [](const Tokenizer& tokenizer) {
    constexpr std::array kNames{" characters", " words", " words", " labels"};
    return c10::str(tokenizer.size() - (tokenizer.decode(0).empty() ? 1 : 0),
                    kNames.at(static_cast<std::size_t>(text::as_pieces(tokenizer)->cut())));
  };
  const LanguageModel& model = training.model;
  return c10::str(std::llround(model.recipe.model.parameter_count()), " parameters, ") +
         (model.answer_tokenizer
              ? c10::str("from ", pieces(*model.tokenizer), " to ", pieces(model.written()), "; ",
                         training.data->held_out_sequences, " rows are held out")
              : c10::str(model.tokenizer->size(), " tokens in the vocabulary"));
}

Backend use_backend(const LanguageModel& model, Backend backend, at::ScalarType type,
                    std::int64_t length) {
  model.transformer.ptr()->set_backend(backend);
  const TransformerOptions& options = model.transformer->options;
  const at::Tensor like = model.transformer->parameters().front();
  const at::Tensor x =
      like.new_empty({1, options.heads, length, options.width_of_a_head()}, type).requires_grad_();
  AttentionOptions call = model::self_attention_call(options, x.device());
  call.key_mask(model.recipe.data.is_table() ? like.new_ones({1, length}, at::kBool)
                                             : at::Tensor());
  return choose_backend(x, x, x, call.dropout(options.dropout).backend(backend)).backend;
}

}  // namespace headwise::experiments
