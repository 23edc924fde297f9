// From the files that a user names to data sets.
#pragma once

#include "headwise/train/language_model.h"

namespace headwise::experiments {

/// Gets a line for the user to read. It may hold any of the user's bytes.
using Say = std::function<void(const std::string& line)>;

struct DataFiles {
  std::vector<std::string> texts;
  std::string table;
  TableOptions options;  // whose encoding is also that of the texts
};

/// It reads its files only once, since one may be standard input.
class DataSource {
 public:
  /// A text leaves out what belongs to the run in `own_folder`, or to any other.
  DataSource(DataFiles files, std::filesystem::path own_folder, Say say);

  /// It is read, and held out, as it was for any run in `continued`.
  std::shared_ptr<Dataset> to_train(const Recipe& recipe, const LanguageModel* base,
                                    const std::filesystem::path& continued, at::Device device);
  /// What a run must note for that.
  const Identity& notes() const { return notes_; }

  struct ToScore {
    std::shared_ptr<Dataset> all;
    std::shared_ptr<Dataset> held_out;  // if the model was trained on this data
    Unseen unseen;
  };
  /// For the model in `own_folder`. With no files, `all` is what its run held out. A `length` takes
  /// the place of the recipe's, and the model's context grows to that if its positions allow.
  ToScore to_score(LanguageModel& model, std::int64_t length) const;

 private:
  ToScore given_to_score(const LanguageModel& model) const;
  void check_suits(const DataOptions& data) const;
  Corpus read_texts(const Identity& run) const;
  Table reported(Table table) const;

  DataFiles files_;
  std::filesystem::path own_folder_;
  Say say_;
  std::optional<Corpus> corpus_;
  std::optional<Table> table_;
  Identity notes_;
};

}  // namespace headwise::experiments
