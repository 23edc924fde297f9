#include <iostream>

#include "experiments/plots.h"
#include "io/files.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/printing.h"

namespace headwise::program {
namespace {

class PlotCommand {
 public:
  void declare(CLI::App& parser) {
    parser.add_option("runs", folders_, "Directories from train or sweep")->required();
    parser.add_option("--out", file_, "The chart")->type_name("FILE.svg")->required();
    parser.add_option("--y", figures_, "Keys of metrics.jsonl, between commas")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->capture_default_str();
    parser.add_option("--x", along_, "What lies across")
        ->check(CLI::IsMember({"step", "seconds"}))
        ->capture_default_str();
    parser.add_option("--lengths", lengths_, "Scores the models at these lengths instead")
        ->type_name("A,B,...")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->excludes("--x");
    parser.add_flag("--log-x", log_x_, "Makes that axis logarithmic")->excludes("--lengths");
    parser.add_flag("--log-y,--log", log_y_, "Makes that axis logarithmic");
    parser.add_option("--title", title_, "The chart's title");
    machine_.declare(parser);
    for (const char* name : {"--device", "--threads"}) {
      parser.get_option(name)->needs("--lengths");
    }
  }

  void run() {
    check_output(file_, "svg");
    std::vector<std::int64_t> lengths(lengths_.size());
    std::ranges::transform(lengths_, lengths.begin(),
                           [](const std::string& text) { return count_in("--lengths", text); });
    const std::vector<experiments::RunGroup> groups = experiments::groups_in(folders_);
    charts::LineChart chart =
        lengths.empty() ? experiments::metrics_chart(groups, figures_, along_)
                        : experiments::lengths_chart(groups, figures_, lengths, machine_.apply());
    chart.title = printable(title_.empty() ? chart.y_label + " by " + chart.x_label : title_);
    chart.y_label = printable(chart.y_label);
    chart.x_scale = log_x_ ? charts::Scale::Log : chart.x_scale;
    chart.y_scale = log_y_ ? charts::Scale::Log : chart.y_scale;
    for (charts::Series& series : chart.series) {
      series.name = printable(series.name);
    }
    io::write_atomically(file_, charts::to_svg(chart));
    std::cout << "Wrote " << printable(file_) << ": " << chart.series.size()
              << (chart.series.size() == 1 ? " curve\n" : " curves\n");
  }

 private:
  std::vector<std::string> folders_;
  std::string file_;
  std::vector<std::string> figures_{"val_loss"};
  std::string along_ = "step";
  std::vector<std::string> lengths_;
  bool log_x_ = false;
  bool log_y_ = false;
  std::string title_;
  MachineFlags machine_;
};

}  // namespace

const Command kPlotCommand{declare_and_run<PlotCommand>, "plot",
                           "Draws any figures of runs and sweeps on one chart",
                           "  headwise plot runs/book runs/heads --y loss --log-y --out loss.svg\n"
                           "  headwise plot runs/book --lengths 64,128,256 --out lengths.svg"};

}  // namespace headwise::program
