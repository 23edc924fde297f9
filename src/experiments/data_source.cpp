#include "experiments/data_source.h"

#include "data/generated/tasks.h"
#include "experiments/stored_run.h"
#include "text/pieces.h"

namespace headwise::experiments {
namespace {

/// In the notes of a run whose table was read on evidence, and not by guesses.
constexpr const char* kColumnsNote = "columns";

/// With what lies behind links and what file managers left, as a run of format 1 or 2 took it.
std::optional<Corpus> with_strays(const DataFiles& given, const PathFilter& is_left_out) try {
  std::vector<std::filesystem::path> files;
  for (const std::filesystem::path text : given.texts) {
    for (const auto& file :
         is_directory(text) ? io::files_below(text, is_left_out) : std::vector{text}) {
      if (file_size(file) > 0) {  // which throws for a pipe, since that can be read only once
        files.push_back(file);
      }
    }
  }
  return read_corpus(files, given.options.encoding);
} catch (const std::exception&) {
  return std::nullopt;
}

/// A model can be scored whatever has become of its run's checkpoint.
Identity identity_if_any(const std::filesystem::path& run) try {
  return train::facts_of_run(run).identity;
} catch (const c10::Error&) {
  return {};
}

void set_length(LanguageModel& model, std::int64_t length) {
  Recipe& recipe = model.recipe;
  TORCH_CHECK(!recipe.data.is_table(),
              "a table's rows have their own lengths, so its model takes no other");
  recipe.data.length = length;
  const std::int64_t tokens =
      recipe.data.is_generated() ? 2 * data::prompt_length(recipe.data) : length;
  TORCH_CHECK(tokens <= recipe.model.context || recipe.model.positions != Positions::Learned,
              "a length of ", length, tokens == length ? "" : c10::str(", or ", tokens, " tokens,"),
              " is too long: the model's context is ", recipe.model.context,
              ", and it has learned no positions beyond that");
  model.transformer->options.context = recipe.model.context =
      std::max(tokens, recipe.model.context);
}

}  // namespace

DataSource::DataSource(DataFiles files, std::filesystem::path own_folder, Say say)
    : files_(std::move(files)), own_folder_(std::move(own_folder)), say_(std::move(say)) {
  TORCH_CHECK(files_.options.encoding.empty() || !files_.texts.empty() || !files_.table.empty(),
              "--encoding requires --text or --data");
}

void DataSource::check_suits(const DataOptions& data) const {
  const bool is_text = data.task == Task::Text;
  TORCH_CHECK(data.is_table() || files_.table.empty(),
              "this model takes no --data; one of pairs or labels does");
  TORCH_CHECK(!data.is_generated() || files_.texts.empty(),
              "this model's task generates its data, so it takes no --text");
  TORCH_CHECK(!data.is_table() || !files_.table.empty(),
              "this model is for a table; give one with --data");
  TORCH_CHECK(!is_text || !files_.texts.empty(), "this model is for a text; give one with --text");
}

Corpus DataSource::read_texts(const Identity& run) const {
  constexpr std::size_t kMostListed = 20;
  const auto& texts = files_.texts;
  const PathFilter of_a_run = [&](const auto& path) { return belongs_to_a_run(path, own_folder_); };
  const bool has_folder = std::ranges::any_of(
      texts, [](const std::string& text) { return std::filesystem::is_directory(text); });
  std::optional<Corpus> corpus =
      has_folder && run.contains(Dataset::kTextKey) ? with_strays(files_, of_a_run) : std::nullopt;
  if (!corpus || corpus->fingerprint != run.at(Dataset::kTextKey)) {
    corpus.reset();
    corpus = read_corpus({texts.begin(), texts.end()}, files_.options.encoding, of_a_run);
  }
  if (const std::size_t count = corpus->files.size(); has_folder || texts.size() > 1) {
    say_(c10::str("Read ", corpus->tokens.numel(), " characters from ", count,
                  count == 1 ? " file:" : " files:"));
    for (const Corpus::File& file : corpus->files | std::views::take(kMostListed)) {
      say_("  " + file.path.string());
    }
    if (count > kMostListed) {
      say_(c10::str("  and ", count - kMostListed, " more"));
    }
  }
  return *corpus;
}

Table DataSource::reported(Table table) const {
  constexpr std::size_t kMostShown = 400;
  std::ranges::for_each(table.origin.report, say_);
  say_(c10::str("The first: ", table[0].input.substr(0, kMostShown), " -> ",
                table[0].answer.substr(0, kMostShown)));
  return table;
}

std::shared_ptr<Dataset> DataSource::to_train(const Recipe& recipe, const LanguageModel* base,
                                              const std::filesystem::path& continued,
                                              at::Device device) {
  check_suits(recipe.data);
  const train::RunFacts run =
      continued.empty() ? train::RunFacts() : train::facts_of_run(continued);
  try {
    if (recipe.data.task == Task::Text && !corpus_) {
      const Corpus own = read_texts(run.identity);
      corpus_ = base ? retokenize(own, extended(base->tokenizer, *own.tokenizer)) : own;
    } else if (recipe.data.is_table() && !table_) {
      TableOptions options = files_.options;
      const bool may_have_guessed = !run.identity.empty() && !run.notes.contains(kColumnsNote);
      auto stored = may_have_guessed ? stored_table(continued, run.identity) : std::nullopt;
      if (stored && !options.columns.empty()) {
        stored->columns = options.columns;
      }
      options.known_labels =
          base ? text::as_pieces(base->written())->pieces() : options.known_labels;
      table_ = reported(data::read_table(files_.table, recipe.data.task, options, stored));
      if (!may_have_guessed) {
        notes_[kColumnsNote] = io::Json(table_->origin.columns).dump();
      }
    }
  } catch (const c10::Error& error) {
    TORCH_CHECK(run.identity.empty() || error.msg().find("--encoding") == std::string::npos,
                error.msg(), ". The run resumes once --encoding names the one that it began with");
    throw;
  }
  if (table_) {
    return table_dataset(*table_, recipe, device, base);
  }
  auto data = corpus_ ? text_dataset(*corpus_, recipe, device) : generated_dataset(recipe, device);
  data->follow(run.identity);
  return data;
}

DataSource::ToScore DataSource::to_score(LanguageModel& model, std::int64_t length) const {
  if (length > 0) {
    set_length(model, length);
  }
  const DataFiles own = files_.texts.empty() && files_.table.empty()
                            ? files_to_score(run_of(own_folder_), model.recipe.data)
                            : DataFiles();
  if (own.texts.empty() && own.table.empty()) {
    return given_to_score(model);
  }
  const ToScore found =
      DataSource(own, own_folder_, [](const std::string& /*line*/) {}).given_to_score(model);
  TORCH_CHECK(own.texts.empty() || found.held_out, "the text in ", c10::Join(", ", own.texts),
              " has changed since the run read it; to score all of it, give it with --text");
  return {own.texts.empty() ? found.all : found.held_out, nullptr, found.unseen};
}

DataSource::ToScore DataSource::given_to_score(const LanguageModel& model) const {
  const Recipe& recipe = model.recipe;
  check_suits(recipe.data);
  const at::Device device = model.transformer->device();
  const std::filesystem::path run = run_of(own_folder_);
  const Identity trained_on = identity_if_any(run);
  ToScore found;
  if (recipe.data.is_generated()) {
    found.all = generated_dataset(recipe, device);
  } else if (recipe.data.is_table()) {
    TableOptions options = files_.options;
    if (options.columns.empty() &&
        std::filesystem::path(files_.table).filename() != train::kHeldOutFile) {
      options.columns = model.columns;
    }
    if (recipe.data.task == Task::Labels) {
      options.alike_labels = options.alike_labels.value_or(AlikeLabels::Merged);
      options.known_labels = text::as_pieces(model.written())->pieces();
    }
    const Table table = reported(read_table(files_.table, recipe.data.task, options));
    found.all = held_out_table(table, model, found.unseen);
    const auto stored = stored_table(run, trained_on);
    if (const auto part = stored ? stored->held_out_part_of(table) : std::nullopt) {
      Unseen counted_above;
      found.held_out = held_out_table(*part, model, counted_above);
    }
  } else {
    const std::int64_t length = recipe.data.length;
    const Corpus corpus = retokenize(read_texts({}), model.tokenizer, &found.unseen);
    text::check_some_is_seen(corpus.tokens.numel() > 0, found.unseen);
    found.all = held_out_text(corpus, length > 0 ? length : recipe.model.context, device);
    if (std::ranges::includes(trained_on, found.all->identity)) {
      const auto parts = text_dataset(corpus, recipe, device);
      parts->follow(trained_on);
      const bool has_same_files =
          parts->identity.contains(Dataset::kFilesKey) == trained_on.contains(Dataset::kFilesKey);
      found.held_out =
          has_same_files && std::ranges::includes(trained_on, parts->identity) ? parts : nullptr;
    }
  }
  return found;
}

}  // namespace headwise::experiments
