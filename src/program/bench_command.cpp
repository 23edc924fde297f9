#include <ATen/Parallel.h>
#include <torch/version.h>

#include <iostream>

#include "bench/attention_bench.h"
#include "charts/chart.h"
#include "io/files.h"
#include "io/json.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/printing.h"
#include "program/progress.h"

namespace headwise::program {
namespace {

using bench::AttentionResult;
using bench::PassResult;

std::vector<std::pair<const char*, PassResult>> passes_of(const AttentionResult& result) {
  std::vector<std::pair<const char*, PassResult>> passes{{"forward", result.forward}};
  if (result.both) {
    passes.emplace_back("both", *result.both);
  }
  return passes;
}

std::optional<double> speedup_of(const PassResult& pass) {
  return pass.peer ? std::optional(pass.peer->median / pass.ours.median) : std::nullopt;
}

void print_bench_table(const std::vector<AttentionResult>& results) {
  std::vector<std::vector<std::string>> rows{{"row", "B x H/G x L/S x D/Dv", "pass", "ms",
                                              "peer ms", "ratio", "GFLOP/s", "of ceiling",
                                              "extra MB", "error"}};
  for (const AttentionResult& result : results) {
    std::string name = result.problem.name;
    std::string shape = result.problem.description();
    std::string error = result.error_ratio ? fixed(*result.error_ratio, 2) + "x" : "-";
    for (const auto& [label, pass] : passes_of(result)) {
      const std::optional<double> speedup = speedup_of(pass);
      rows.push_back({std::exchange(name, ""), std::exchange(shape, ""), label,
                      rounded(pass.ours.median), pass.peer ? rounded(pass.peer->median) : "-",
                      speedup ? rounded(*speedup) + "x" : "-", rounded(pass.gflops()),
                      pass.ceiling ? fixed(100 * pass.gflops() / *pass.ceiling, 0) + "%" : "-",
                      fixed(pass.extra_bytes / 1e6, 1), std::exchange(error, "")});
    }
  }
  print_table(std::cout, rows, 3);
  std::cout << "\nboth: forward plus backward. peer: at::scaled_dot_product_attention.\n"
               "ceiling: the CPU's rate of multiply-adds, or in decoding of reading K and V.\n"
               "error: our RMS error against float64, over the peer's.\n";
}

io::Json bench_json(const AttentionResult& result) {
  io::Json row{{"name", result.problem.name},
               {"shape", result.problem.description()},
               {"dtype", train::type_name(result.problem.type)},
               {"backend", backend_name(result.forward.backend)}};
  if (result.error_ratio) {
    row["error_ratio"] = *result.error_ratio;
  }
  for (const auto& [label, pass] : passes_of(result)) {
    io::Json& json = row[label];
    json = {{"backend", backend_name(pass.backend)},
            {"ms", pass.ours.median},
            {"spread_ms", pass.ours.spread},
            {"gflops", pass.gflops()},
            {"extra_mb", pass.extra_bytes / 1e6}};
    if (pass.peer) {
      json["peer_ms"] = pass.peer->median;
      json["ratio"] = speedup_of(pass).value_or(0);
    }
    if (pass.ceiling) {
      json["ceiling_gflops"] = *pass.ceiling;
      json["share_of_ceiling"] = pass.gflops() / *pass.ceiling;
    }
  }
  return row;
}

std::string bench_chart(const std::vector<AttentionResult>& results, const std::string& machine) {
  charts::BarChart chart{"headwise::attention on " + machine,
                         "times as fast as at::scaled_dot_product_attention",
                         {"forward", "forward + backward"}};
  for (const AttentionResult& result : results) {
    chart.rows.push_back({result.problem.name});
    for (const auto& pass : passes_of(result)) {
      chart.rows.back().bars.push_back({speedup_of(pass.second).value_or(0)});
    }
  }
  return charts::to_svg(chart);
}

class BenchCommand {
 public:
  void declare(CLI::App& parser) {
    std::vector<std::string> names;
    for (const bench::AttentionCase& row : bench::attention_suite()) {
      names.push_back(row.name);
    }
    CLI::Option* rows = parser.add_option("--row", rows_, "Rows of the suite; by default, all")
                            ->delimiter(',')
                            ->check(CLI::IsMember(names));
    shape_flags_ = {
        add_count(parser, "--batch", shape_.batch, "B"),
        add_count(parser, "--heads", shape_.heads, "H"),
        add_count(parser, "--kv-heads", shape_.kv_heads, "G; by default H"),
        add_count(parser, "--length", shape_.queries, "L, the queries"),
        add_count(parser, "--keys", shape_.keys, "S; by default L"),
        add_count(parser, "--head-width", shape_.width, "D"),
        add_count(parser, "--value-width", shape_.value_width, "Dv; by default D"),
        parser.add_flag("--causal", shape_.causal, "Hides later keys"),
        add_count(parser, "--window", shape_.window, "Hides keys this far away or more"),
        add_count(parser, "--segments", shape_.segments, "Packs N documents into a sequence"),
        parser.add_flag("--padded", shape_.padded, "Gives sequence b only (b + 1) / B of its keys"),
        parser.add_flag("--bias", shape_.bias, "Adds a trainable bias [1,H,L,S]"),
        add_amount(parser, "--dropout", shape_.dropout, "The share of weights dropped")};
    for (CLI::Option* flag : shape_flags_) {
      flag->group("One shape, instead of the suite");
      flag->excludes(rows);
    }
    machine_.declare(parser);
    add_type(parser, type_, "The type of every row");
    add_backend(parser, settings_.backend);
    add_amount(parser, "--seconds", settings_.seconds, "How long to time each pass");
    parser.add_flag("!--no-peer", settings_.peer,
                    "Skips LibTorch and the float64 check, for huge shapes");
    parser.add_flag("--json", json_, "Prints JSON instead of a table");
    parser.add_option("--svg", svg_, "Also draws the ratios")
        ->type_name("FILE")
        ->excludes("--no-peer");
  }

  void run() {
    check_output(svg_, "svg");
    settings_.device = machine_.apply();
    const std::string machine = describe(settings_.device);
    if (!json_) {
      std::cout << machine << ", LibTorch " << TORCH_VERSION << (type_.empty() ? "" : ", " + type_)
                << "\n\n"
                << std::flush;
    }
    std::vector<AttentionResult> results;
    std::vector<bench::AttentionCase> cases = chosen_cases();
    const auto progress = occasional_progress("of the rows timed");
    for (bench::AttentionCase& problem : cases) {
      progress(static_cast<double>(results.size()) / static_cast<double>(cases.size()));
      problem.type = type_.empty() ? problem.type : train::kTypes.at(type_);
      results.push_back(bench::bench_attention(problem, settings_));
    }
    json_ ? print_json(results) : print_bench_table(results);
    if (!svg_.empty()) {
      io::write_atomically(svg_, bench_chart(results, machine));
    }
  }

 private:
  std::vector<bench::AttentionCase> chosen_cases() const {
    if (std::ranges::any_of(shape_flags_,
                            [](const CLI::Option* flag) { return flag->count() > 0; })) {
      return {shape_};
    }
    std::vector<bench::AttentionCase> cases = bench::attention_suite();
    std::erase_if(cases, [&](const bench::AttentionCase& row) {
      return !rows_.empty() && std::ranges::find(rows_, row.name) == rows_.end();
    });
    return cases;
  }

  void print_json(const std::vector<AttentionResult>& results) const {
    io::Json json{{"device", settings_.device.str()},
                  {"threads", at::get_num_threads()},
                  {"libtorch", TORCH_VERSION}};
    for (const AttentionResult& result : results) {
      json["rows"].push_back(bench_json(result));
    }
    std::cout << json.dump(2) << '\n';
  }

  std::vector<std::string> rows_;
  bench::AttentionCase shape_;
  std::vector<CLI::Option*> shape_flags_;
  MachineFlags machine_;
  std::string type_;
  bench::BenchSettings settings_;
  bool json_ = false;
  std::string svg_;
};

}  // namespace

const Command kBenchCommand{
    declare_and_run<BenchCommand>, "bench", "Times attention against LibTorch's",
    "  headwise bench\n"
    "  headwise bench --batch 2 --heads 8 --length 777 --head-width 80 --causal"};

}  // namespace headwise::program
