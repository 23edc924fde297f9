#include "train/metrics.h"

#include <fcntl.h>

#include <cmath>
#include <cstring>
#include <fstream>

namespace headwise::train {
namespace {

constexpr std::array kOptionalFigures{std::pair{"learning_rate", &StepReport::learning_rate},
                                      std::pair{"grad_norm", &StepReport::grad_norm},
                                      std::pair{"accuracy", &StepReport::accuracy}};

nlohmann::ordered_json json_of(const StepReport& report) {
  nlohmann::ordered_json line{
      {"step", report.step}, {"loss", report.loss}, {"seconds", report.seconds}};
  for (const auto& [key, field] : kOptionalFigures) {
    if (const std::optional<double>& figure = report.*field) {
      line[key] = *figure;
    }
  }
  if (report.evaluation) {
    line.update(as_json(*report.evaluation));
  }
  return line;
}

std::string line_of(const StepReport& report) { return json_of(report).dump() + '\n'; }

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
  for (const auto& [key, field] : kOptionalFigures) {
    report.*field = json.contains(key) ? std::optional(number(key).value_or(NAN)) : std::nullopt;
  }
  if (number("val_loss")) {
    report.evaluation = evaluation_in(json);
  }
  return report;
}

}  // namespace

nlohmann::ordered_json as_json(const Evaluation& evaluation) {
  nlohmann::ordered_json json{{"val_loss", evaluation.loss}};
  if (evaluation.accuracy && !std::isnan(*evaluation.accuracy)) {
    json["val_accuracy"] = *evaluation.accuracy;
  }
  for (const auto& [name, value] : evaluation.metrics) {
    TORCH_CHECK(name != "loss" && name != "accuracy",
                "headwise::Trainer: an evaluation has a field for its ", name,
                ", so a metric cannot have that name");
    json[kHeldOut + name] = value;
  }
  return json;
}

Evaluation evaluation_in(const io::Json& json) {
  Evaluation evaluation;
  for (const auto& item : json.items()) {
    const double value = item.value().is_number() ? item.value().get<double>() : NAN;
    if (item.key() == "val_loss") {
      evaluation.loss = value;
    } else if (item.key() == "val_accuracy") {
      evaluation.accuracy = value;
    } else if (item.key().starts_with(kHeldOut)) {
      evaluation.metrics[item.key().substr(std::strlen(kHeldOut))] = value;
    }
  }
  return evaluation;
}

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

std::optional<double> figure_of(const StepReport& report, const std::string& key) {
  if (key == "step" || key == "loss") {  // with no JSON, since loss.svg is drawn so often
    return key == "step" ? static_cast<double>(report.step) : report.loss;
  }
  if (key.starts_with(kHeldOut) && !report.evaluation) {
    return std::nullopt;
  }
  const nlohmann::ordered_json line = json_of(report);
  return line.contains(key) ? std::optional(line[key].get<double>()) : std::nullopt;
}

std::set<std::string> names_of_figures(const std::vector<StepReport>& history) {
  std::set<std::string> names;
  for (const StepReport& report : history) {
    const auto line = report.evaluation || &report == &history.back()
                          ? json_of(report)
                          : nlohmann::ordered_json::object();
    for (const auto& item : line.items()) {
      names.insert(item.key());
    }
  }
  return names;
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

}  // namespace headwise::train
