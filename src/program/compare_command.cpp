#include <iostream>
#include <set>

#include "bench/comparison.h"
#include "charts/chart.h"
#include "io/files.h"
#include "io/json.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/printing.h"
#include "program/progress.h"

namespace headwise::program {
namespace {

struct ComparisonReport {
  struct Point {
    bench::ModuleCase problem;
    std::vector<bench::ContenderResult> results;
  };

  std::string sweep;  // "heads", "length", or empty for a single point
  std::vector<Point> points;
  std::vector<std::vector<double>> losses;  // for each contender, if they were trained
  double tolerance = 0;

  /// The contenders that differ from float64 by more than the tolerance, at any point.
  std::set<std::string> disagreeing() const;

  void print_tables() const;
  std::string json() const;
  std::string svg() const;
};

using bench::ContenderResult;
using Point = ComparisonReport::Point;
using Rows = std::vector<std::vector<std::string>>;

std::int64_t swept_size(const std::string& sweep, const Point& point) {
  return sweep == "heads" ? point.problem.heads : point.problem.length;
}

std::string shape_of(const bench::ModuleCase& c, const std::string& sweep) {
  return c10::str(c.causal ? "Causal self" : "Self", "-attention",
                  c.layer ? c10::str(" layer, MLP ", c.feedforward, ", dropout ", c.dropout) : "",
                  ", batch ", c.batch, sweep == "length" ? "" : c10::str(", length ", c.length),
                  ", width ", c.width, sweep == "heads" ? "" : c10::str(", ", c.heads, " heads"),
                  ", ", train::type_name(c.type));
}

void print_point(const Point& point) {
  const std::vector<ContenderResult>& results = point.results;
  const auto with_spread = [](const bench::Timing& timing) {
    return rounded(timing.median) + " ±" + fixed(100 * timing.spread / timing.median, 0) + "%";
  };
  std::map<std::string, double> ms;
  for (const ContenderResult& result : results) {
    ms[result.key] = result.milliseconds();
  }
  const double unit = ms.contains("fused") ? ms["fused"] : results.front().milliseconds();
  const auto ratio = [](double slow, double fast) { return fixed(slow / fast, 2) + "x"; };
  const bool has_both = ms.contains("fused") && ms.contains("per-head");
  if (has_both) {
    std::cout << "Fused is " << ratio(ms["per-head"], unit) << " as fast as per-head.\n\n";
  }
  Rows rows{{"", "parameters", "output diff", "gradient diff", "forward ms", "backward ms",
             "time ratio", "peak MB"}};
  for (const ContenderResult& result : results) {
    rows.push_back({result.name, std::to_string(result.parameters),
                    scientific(result.output_difference), scientific(result.gradient_difference),
                    with_spread(result.forward), with_spread(result.backward),
                    ratio(result.milliseconds(), unit), fixed(result.peak_bytes / 1e6, 1)});
  }
  print_table(std::cout, rows);
  std::cout << '\n';
  if (has_both && ms.contains("fused-reference") && ms.contains("per-head-reference")) {
    std::cout << "Fusing gains " << ratio(ms["per-head-reference"], ms["fused-reference"])
              << " on the reference backend; the fast backend gains "
              << ratio(ms["fused-reference"], unit) << " when fused.\n";
  }
}

/// A row for each contender, and a column for each heading.
void print_by_contender(const std::vector<ContenderResult>& contenders,
                        const std::vector<std::string>& headings,
                        const std::function<std::string(std::size_t, std::size_t)>& cell) {
  Rows rows{headings};
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    rows.push_back({contenders[i].name});
    for (std::size_t column = 0; column + 1 < headings.size(); ++column) {
      rows.back().push_back(cell(i, column));
    }
  }
  print_table(std::cout, rows);
}

std::set<std::string> ComparisonReport::disagreeing() const {
  std::set<std::string> names;
  for (const Point& point : points) {
    for (const ContenderResult& result : point.results) {
      if (!result.agrees(tolerance)) {
        names.insert(result.name);
      }
    }
  }
  return names;
}

void ComparisonReport::print_tables() const {
  const Point& first = points.front();
  std::cout << shape_of(first.problem, sweep) << ", on " << describe(first.problem.device)
            << "\n\n";
  if (sweep.empty()) {
    print_point(first);
  } else {
    std::vector<std::string> headings{"forward + backward ms, by " + sweep};
    for (const Point& point : points) {
      headings.push_back(std::to_string(swept_size(sweep, point)));
    }
    print_by_contender(first.results, headings, [&](std::size_t i, std::size_t column) {
      return rounded(points[column].results[i].milliseconds());
    });
    std::cout << '\n';
    headings.front() = "peak MB, by " + sweep;
    print_by_contender(first.results, headings, [&](std::size_t i, std::size_t column) {
      return fixed(points[column].results[i].peak_bytes / 1e6, 1);
    });
  }
  if (!losses.empty()) {
    const std::size_t steps = losses.front().size();
    const std::size_t columns = std::min<std::size_t>(steps, 6);
    const auto step_in = [&](std::size_t column) {
      return columns == 1 ? 0 : column * (steps - 1) / (columns - 1);
    };
    std::vector<std::string> headings{"loss at step"};
    for (std::size_t column = 0; column < columns; ++column) {
      headings.push_back(std::to_string(step_in(column) + 1));
    }
    std::cout << '\n';
    print_by_contender(first.results, headings, [&](std::size_t i, std::size_t column) {
      return fixed(losses[i][step_in(column)], 7);
    });
  }
  if (disagreeing().empty()) {
    std::cout << "All agree with float64, in outputs and gradients, to " << scientific(tolerance)
              << " of the largest value.\n";
  }
}

std::string ComparisonReport::json() const {
  const bench::ModuleCase& first = points.front().problem;
  io::Json json{{"device", first.device.str()},
                {"dtype", train::type_name(first.type)},
                {"causal", first.causal},
                {"tolerance", tolerance},
                {"agree", disagreeing().empty()}};
  if (first.layer) {
    json["layer"] = {{"feedforward", first.feedforward}, {"dropout", first.dropout}};
  }
  for (const auto& [problem, results] : points) {
    io::Json point{{"batch", problem.batch},
                   {"length", problem.length},
                   {"width", problem.width},
                   {"heads", problem.heads}};
    for (std::size_t i = 0; i < results.size(); ++i) {
      const ContenderResult& result = results[i];
      point["contenders"].push_back({{"name", result.name},
                                     {"parameters", result.parameters},
                                     {"output_difference", result.output_difference},
                                     {"gradient_difference", result.gradient_difference},
                                     {"forward_ms", result.forward.median},
                                     {"forward_spread_ms", result.forward.spread},
                                     {"backward_ms", result.backward.median},
                                     {"backward_spread_ms", result.backward.spread},
                                     {"peak_mb", result.peak_bytes / 1e6}});
      if (!losses.empty()) {
        point["contenders"].back()["losses"] = losses[i];
      }
    }
    json["shapes"].push_back(point);
  }
  return json.dump(2);
}

std::string ComparisonReport::svg() const {
  const Point& first = points.front();
  const std::string title = shape_of(first.problem, sweep);
  const std::string device = "On " + describe(first.problem.device);
  const std::string of_times = device + "; medians, with the distance between the quartiles";
  const auto is_faint = [&](const ContenderResult& result) {
    return first.problem.only.empty() && result.key != "fused" && result.key != "per-head";
  };
  if (sweep.empty() && losses.empty()) {
    charts::BarChart chart{title, "milliseconds", {"forward", "backward"}, {}, of_times};
    for (const ContenderResult& result : first.results) {
      chart.rows.push_back({result.name,
                            {{result.forward.median, result.forward.spread},
                             {result.backward.median, result.backward.spread}},
                            is_faint(result)});
    }
    std::ranges::stable_sort(chart.rows, {}, &charts::BarChart::Row::is_faint);
    return charts::to_svg(chart);
  }
  using enum charts::Scale;
  charts::LineChart chart =
      sweep.empty()
          ? charts::LineChart{title, "step", "loss", {}, Linear, Linear, device}
          : charts::LineChart{title, sweep, "forward + backward, ms", {}, Doubling, Log, of_times};
  for (std::size_t i = 0; i < first.results.size(); ++i) {
    charts::Series series{first.results[i].name, {}, is_faint(first.results[i])};
    for (std::size_t step = 0; sweep.empty() && step < losses[i].size(); ++step) {
      series.points.push_back({static_cast<double>(step + 1), losses[i][step]});
    }
    for (std::size_t j = 0; !sweep.empty() && j < points.size(); ++j) {
      const ContenderResult& result = points[j].results[i];
      const double time = result.milliseconds();
      const double spread = result.forward.spread + result.backward.spread;
      series.points.push_back(
          {static_cast<double>(swept_size(sweep, points[j])), time, time - spread, time + spread});
    }
    chart.series.push_back(series);
  }
  std::ranges::stable_sort(chart.series, {}, &charts::Series::is_faint);
  return charts::to_svg(chart);
}

class CompareCommand {
 public:
  void declare(CLI::App& parser) {
    add_count(parser, "--batch", problem_.batch, "Sequences");
    length_flag_ = add_count(parser, "--length", problem_.length, "Tokens in each");
    add_count(parser, "--width", problem_.width, "The model's width");
    heads_flag_ = add_count(parser, "--heads", problem_.heads, "Heads, which divide the width");
    parser.add_flag("--causal,!--no-causal", problem_.causal, "Hides later keys; on by default");
    machine_.declare(parser);
    add_type(parser, type_, "The type of weights and inputs")->capture_default_str();
    parser
        .add_option("--sweep", report_.sweep,
                    "Doubles the heads up to --heads or 32, or the length up to --length or 512")
        ->check(CLI::IsMember({"heads", "length"}));
    parser.add_option("--only", problem_.only, "The contenders, between commas; by default, all")
        ->delimiter(',')
        ->check(CLI::IsMember(
            std::vector<std::string>(bench::kContenderKeys.begin(), bench::kContenderKeys.end())));
    add_count(parser, "--train", steps_, "Also trains each contender for N steps")
        ->excludes("--sweep");
    CLI::Option* layer =
        parser.add_flag("--layer", problem_.layer, "Compares whole encoder layers instead")
            ->excludes("--train");
    add_count(parser, "--feedforward", problem_.feedforward, "The width of a layer's MLP")
        ->needs(layer);
    add_amount(parser, "--dropout", problem_.dropout, "A layer's dropout")->needs(layer);
    add_amount(parser, "--tolerance", tolerance_, "The difference allowed; by default, the type's");
    add_amount(parser, "--seconds", seconds_, "How long to time each shape");
    parser.add_flag("--json", json_, "Prints JSON instead of tables");
    parser.add_option("--svg", svg_, "Also draws the times, or the losses")->type_name("FILE");
  }

  void run() {
    check_output(svg_, "svg");
    problem_.device = machine_.apply();
    TORCH_CHECK(problem_.dropout < 1, "--dropout must be below 1, but is ", problem_.dropout);
    problem_.type = train::kTypes.at(type_);
    report_.tolerance = tolerance_ >= 0 ? tolerance_ : bench::rounding_tolerance(problem_.type);
    const std::vector<bench::ModuleCase> all = problems();
    const auto progress = occasional_progress("of the shapes timed");
    for (const bench::ModuleCase& problem : all) {
      progress(static_cast<double>(report_.points.size()) / static_cast<double>(all.size()));
      TORCH_CHECK(problem.width % problem.heads == 0, "--heads must divide --width, but they are ",
                  problem.heads, " and ", problem.width);
      report_.points.push_back({problem, bench::compare_modules(problem, seconds_)});
    }
    if (steps_ > 0) {
      report_.losses = bench::compare_learning(problem_, steps_, occasional_progress("trained"));
    }
    if (json_) {
      std::cout << report_.json() << '\n';
    } else {
      report_.print_tables();
    }
    if (!svg_.empty()) {
      io::write_atomically(svg_, report_.svg());
    }
    TORCH_CHECK(report_.disagreeing().empty(), "these disagree with float64 by more than ",
                report_.tolerance, ": ", c10::Join("; ", report_.disagreeing()));
  }

 private:
  std::vector<bench::ModuleCase> problems() const {
    std::vector<bench::ModuleCase> list;
    if (report_.sweep == "heads") {
      const bool given = heads_flag_->count() > 0;
      const std::int64_t most = given ? problem_.heads : 32;
      for (std::int64_t heads = 1; heads <= most && problem_.width % heads == 0; heads *= 2) {
        list.push_back(problem_);
        list.back().heads = heads;
      }
      if (given && list.back().heads != most) {
        list.push_back(problem_);
      }
    } else if (report_.sweep == "length") {
      const std::int64_t most = length_flag_->count() > 0 ? problem_.length : 512;
      for (std::int64_t length = most; length > most / 32; length /= 2) {
        list.insert(list.begin(), problem_)->length = length;
      }
    } else {
      list.push_back(problem_);
    }
    return list;
  }

  bench::ModuleCase problem_;
  const CLI::Option* length_flag_ = nullptr;
  const CLI::Option* heads_flag_ = nullptr;
  MachineFlags machine_;
  std::string type_ = "float32";
  std::int64_t steps_ = 0;
  double tolerance_ = -1;
  double seconds_ = 2;
  bool json_ = false;
  std::string svg_;
  ComparisonReport report_;
};

}  // namespace

const Command kCompareCommand{declare_and_run<CompareCommand>, "compare",
                              "Compares the fused and per-head modules, and LibTorch's",
                              "  headwise compare --batch 16 --length 256 --width 384 --heads 6\n"
                              "  headwise compare --sweep heads --svg heads.svg"};

}  // namespace headwise::program
