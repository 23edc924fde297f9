#include "experiments/plots.h"

#include <cstring>

#include "train/checkpoint.h"
#include "train/curves.h"
#include "train/metrics.h"

namespace headwise::experiments {
namespace {

namespace fs = std::filesystem;

bool has_metrics(const fs::path& folder) { return fs::exists(folder / train::kMetricsFile); }

/// The folders in `parent` whose names have `word`, with any numbers in them in order.
std::vector<fs::path> folders_with(const fs::path& parent, const char* word) {
  std::vector<fs::path> found;
  std::error_code no_folder;
  for (const fs::path& path : fs::directory_iterator(parent, no_folder)) {
    if (fs::is_directory(path) && path.filename().string().find(word) != std::string::npos) {
      found.push_back(path);
    }
  }
  std::ranges::sort(found, [](auto& a, auto& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  return found;
}

std::vector<fs::path> furthest_seeds_in(const fs::path& combination) {
  std::vector<std::pair<fs::path, std::size_t>> steps;
  std::size_t most = 1;
  for (const fs::path& run : folders_with(combination, "seed=")) {
    steps.emplace_back(run, train::read_metrics(run / train::kMetricsFile).size());
    most = std::max(most, steps.back().second);
  }
  std::vector<fs::path> furthest;
  for (const auto& [run, done] : steps) {
    if (done == most) {
      furthest.push_back(run);
    } else {
      TORCH_WARN(run.string(), " is left out, since it has only ", done, " of ", most, " steps");
    }
  }
  return furthest;
}

/// `history_of` a run gives its reports, in which `along` is across and `figures` are up.
charts::LineChart chart_of(const std::vector<RunGroup>& groups,
                           const std::vector<std::string>& figures, const std::string& along,
                           const std::function<train::History(const fs::path&)>& history_of) {
  constexpr std::int64_t kMostPoints = 200;
  charts::LineChart chart{.x_label = along, .y_label = c10::Join(", ", figures)};
  std::set<std::size_t> seeds;
  for (const RunGroup& group : groups) {
    std::vector<train::History> histories;
    std::ranges::transform(group.runs, std::back_inserter(histories), history_of);
    TORCH_CHECK(!histories.front().empty(), group.name, " has not done a step yet");
    for (const std::string& figure : figures) {
      const std::string with_figure = (groups.size() > 1 ? group.name + ": " : "") + figure;
      chart.series.push_back({figures.size() > 1 ? with_figure : group.name,
                              train::mean_points(histories, figure, along, kMostPoints)});
      TORCH_CHECK(!chart.series.back().points.empty(), group.name, " has no ", figure, ", only ",
                  c10::Join(", ", train::names_of_figures(histories.front())));
    }
    seeds.insert(group.runs.size());
  }
  chart.note = seeds.size() > 1 ? "The mean and the range of each curve's seeds"
                                : train::note_on(*seeds.begin());
  return chart;
}

}  // namespace

std::vector<RunGroup> groups_in(const std::vector<std::string>& folders) {
  std::vector<RunGroup> groups;
  for (const std::string& folder : folders) {
    if (has_metrics(folder)) {
      groups.push_back({folder, {folder}});
      continue;
    }
    const std::size_t before = groups.size();
    std::vector<fs::path> combinations = folders_with(folder, "=");
    combinations.emplace_back(folder);
    for (const fs::path& each : combinations) {
      if (const std::vector<fs::path> runs = furthest_seeds_in(each); !runs.empty()) {
        groups.push_back({folders.size() > 1 || each == folder ? each : each.filename(), runs});
      }
    }
    TORCH_CHECK(groups.size() > before, folder, " is neither a sweep, nor a run with a ",
                train::kMetricsFile);
  }
  return groups;
}

charts::LineChart metrics_chart(const std::vector<RunGroup>& groups,
                                const std::vector<std::string>& figures, const std::string& along) {
  return chart_of(groups, figures, along, [](const fs::path& run) {
    return train::read_metrics(run / train::kMetricsFile);
  });
}

charts::LineChart lengths_chart(const std::vector<RunGroup>& groups,
                                const std::vector<std::string>& figures,
                                const std::vector<std::int64_t>& lengths, at::Device device) {
  for (const std::string& figure : figures) {
    TORCH_CHECK(figure == "val_loss" || figure == "val_accuracy",
                "scoring at other lengths gives val_loss or val_accuracy, but not ", figure);
  }
  charts::LineChart chart = chart_of(groups, figures, "step", [&](const fs::path& run) {
    LanguageModel model = load_language_model(run);
    model.transformer->to(device);
    const DataSource source({}, run, [](const std::string& /*line*/) {});
    train::History scores;  // with each length as a step
    for (const std::int64_t length : std::set(lengths.begin(), lengths.end())) {
      const std::shared_ptr<Dataset> data = source.to_score(model, length).all;
      scores.push_back({.step = length, .evaluation = score(model, *data)});
    }
    return scores;
  });
  chart.x_label = "length";
  chart.x_scale = charts::Scale::Doubling;
  return chart;
}

}  // namespace headwise::experiments
