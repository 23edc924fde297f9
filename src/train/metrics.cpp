#include "train/metrics.h"

#include <fcntl.h>

#include <cmath>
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
  const bool overflowed = json.contains("loss") && json["loss"].is_null();  // JSON has no NaN
  const std::optional<double> loss = overflowed ? std::optional<double>(NAN) : number("loss");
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

}  // namespace

std::vector<StepReport> read_metrics(const std::filesystem::path& path) {
  constexpr std::string_view kStart = R"({"step":)";
  std::vector<StepReport> reports;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::optional<StepReport> report = report_in(line);
    // A kill can cut the last line short, and a crash can leave zeros for the rest.
    const std::string written = line.substr(0, line.find('\0'));
    const bool is_cut = (file.eof() || written != line || line.empty()) &&
                        !io::Json::accept(line) &&
                        kStart.starts_with(written.substr(0, kStart.size()));
    TORCH_CHECK(report || is_cut, path.string(), " has a line that no run wrote, ", io::brief(line),
                "; move the file, or choose another directory");
    if (report && (reports.empty() || report->step > reports.back().step)) {
      reports.push_back(*report);
    }
  }
  return reports;
}

Metrics::Metrics(const std::filesystem::path& path, std::int64_t last_step)
    : path_(path), history_(read_metrics(path)) {
  std::erase_if(history_, [&](const StepReport& report) { return report.step > last_step; });
  rewrite();
}

Metrics::Metrics(const std::string& lines) {
  for (const std::string_view line : c10::split(lines, '\n')) {
    if (const std::optional<StepReport> report = report_in(std::string(line))) {
      history_.push_back(*report);
    }
  }
}

void Metrics::add(const StepReport& report) {
  const bool replaces = !history_.empty() && history_.back().step == report.step;
  (replaces ? history_.back() : history_.emplace_back()) = report;
  if (file_) {
    replaces ? rewrite() : file_->write(line_of(report));
  }
}

std::string Metrics::lines() const {
  std::string content;
  for (const StepReport& report : history_) {
    content += line_of(report);
  }
  return content;
}

void Metrics::rewrite() {
  io::write_atomically(path_, lines());
  file_ = std::make_unique<io::File>(path_, O_WRONLY | O_APPEND);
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
