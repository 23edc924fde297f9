#include "train/metrics.h"

#include <fcntl.h>

#include <fstream>

#include "charts/chart.h"
#include "io/json.h"

namespace headwise::train {
namespace {

std::string line_of(const StepReport& report) {
  nlohmann::ordered_json line{
      {"step", report.step}, {"loss", report.loss}, {"seconds", report.seconds}};
  if (report.evaluation) {
    line["val_loss"] = report.evaluation->loss;
    if (report.evaluation->accuracy) {
      line["val_accuracy"] = *report.evaluation->accuracy;
    }
  }
  return line.dump() + '\n';
}

std::optional<StepReport> report_in(const std::string& line) {
  const io::Json json = io::Json::parse(line, nullptr, /*allow_exceptions=*/false);
  const auto number = [&](const char* key) {
    return json.contains(key) && json[key].is_number() ? std::optional(json[key].get<double>())
                                                       : std::nullopt;
  };
  const std::optional<double> loss = number("loss");
  const std::optional<double> seconds = number("seconds");
  if (!number("step") || !loss || !seconds) {
    return std::nullopt;
  }
  StepReport report{json["step"].get<std::int64_t>(), *loss, *seconds};
  if (const std::optional<double> val_loss = number("val_loss")) {
    report.evaluation = {*val_loss, number("val_accuracy")};
  }
  return report;
}

/// Rewrites the file with only the lines to keep, and returns them.
std::vector<StepReport> keep_until(const std::filesystem::path& path, std::int64_t last_step) {
  std::vector<StepReport> kept;
  std::string content;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::optional<StepReport> report = report_in(line);
    if (report && report->step <= last_step && (kept.empty() || report->step > kept.back().step)) {
      kept.push_back(*report);
      content += line + '\n';
    }
  }
  io::write_atomically(path, content);
  return kept;
}

}  // namespace

Metrics::Metrics(const std::filesystem::path& path, std::int64_t last_step)
    : history_(keep_until(path, last_step)), file_(path, O_WRONLY | O_APPEND) {}

void Metrics::add(const StepReport& report) {
  file_.write(line_of(report));
  history_.push_back(report);
}

std::string Metrics::chart() const {
  constexpr std::size_t kMostPoints = 500;
  const std::size_t run = history_.size() / kMostPoints + 1;  // steps averaged into one point
  charts::Series training{"training"};
  charts::Series held_out{"held out"};
  double sum = 0;
  for (std::size_t i = 0; i < history_.size(); ++i) {
    const StepReport& report = history_[i];
    sum += report.loss;
    if ((i + 1) % run == 0) {
      training.points.emplace_back(report.step, std::exchange(sum, 0) / static_cast<double>(run));
    }
    if (report.evaluation) {
      held_out.points.emplace_back(report.step, report.evaluation->loss);
    }
  }
  return charts::to_svg(charts::LineChart{"Loss", "step", "loss", {training, held_out}});
}

}  // namespace headwise::train
