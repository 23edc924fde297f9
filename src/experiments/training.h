// From what a user asks for to a model, its data and its objective, ready for a `Trainer`.
#pragma once

#include "experiments/data_source.h"
#include "recipe/fields.h"

namespace headwise::experiments {

using recipe::Settings;

struct TrainingRequest {
  std::string recipe;             // a file, or the name of a shipped one
  std::filesystem::path shipped;  // the folder of those
  Settings settings;
  std::string base;  // a model to start from
  DataFiles data;
  RunOptions run;  // its directory, whether it resumes, how often it saves, and any notes
  at::Device device = at::kCPU;
  Backend backend = Backend::Auto;
  std::optional<at::ScalarType> type;
  std::optional<bool> cuda_graph;

  Say say;
  OnProgress on_scoring;
  /// Runs before the first run that could use headwise's own CUDA kernel.
  std::function<void()> tune;
};

struct Training {
  LanguageModel model;
  std::shared_ptr<Dataset> data;
  Objective objective;
  RunOptions run;
  Backend backend;
};

class TrainingPlan {
 public:
  /// Loads the recipe and any base model, and sets the process up for training.
  explicit TrainingPlan(TrainingRequest request);

  const TrainingRequest& request() const { return request_; }
  /// With the request's settings, and then `more`.
  Recipe recipe(const Settings& more = {}) const;
  /// For a sweep: all its runs read their data as this one did.
  void read_data_as(const std::filesystem::path& run) { continued_ = run; }
  /// Throws if the recipe is invalid, or does not suit the data.
  void check(const Recipe& recipe);
  /// The run is in the request's directory, or in the `folder` below it, where it always resumes.
  Training prepare(const Recipe& recipe, const std::string& folder = "");

 private:
  Recipe written_recipe();
  Backend settle_backend(const Training& training);

  TrainingRequest request_;
  DataSource source_;
  std::filesystem::path continued_;  // a run that may be there to resume
  std::unique_ptr<LanguageModel> base_;
  std::string base_identity_ = "none";
  Recipe written_;
};

/// Of the model and its tokens, in words.
std::string sizes_of(const Training& training);

/// Gives the model, already on its device, the backend. Returns the one that will train it in
/// `type` on sequences of `length` tokens, and throws if it cannot.
Backend use_backend(const LanguageModel& model, Backend backend, at::ScalarType type = at::kFloat,
                    std::int64_t length = 1);

}  // namespace headwise::experiments
