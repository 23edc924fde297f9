// The commands of the program. Each throws on failure.
#pragma once

#include <CLI/CLI.hpp>
#include <c10/core/Device.h>

namespace headwise::program {

struct Command {
  void (*attach)(CLI::App& parser);
  const char* name;
  const char* summary;
  const char* examples;
};

/// Has a `Flags` object declare its flags, and run once they are parsed.
template <class Flags>
void declare_and_run(CLI::App& parser) {
  auto flags = std::make_shared<Flags>();
  flags->declare(parser);
  parser.callback([flags] { flags->run(); });
}

extern const Command kTrainCommand;
extern const Command kResumeCommand;
extern const Command kSweepCommand;
extern const Command kPlotCommand;
extern const Command kEvalCommand;
extern const Command kGenerateCommand;
extern const Command kExportCommand;
extern const Command kAttendCommand;
extern const Command kInspectCommand;
extern const Command kCompareCommand;
extern const Command kBenchCommand;
extern const Command kTuneCommand;

/// Tunes a GPU that could run a kernel and has no profile. It prints what goes wrong, and goes
/// on.
void tune_if_new(c10::Device device);

}  // namespace headwise::program
