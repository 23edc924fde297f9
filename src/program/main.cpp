#include <c10/util/Exception.h>

#include <csignal>
#include <iostream>
#include <sstream>

#include "program/commands.h"
#include "program/printing.h"

namespace {

using namespace headwise::program;

void tell(std::string_view message) {
  constexpr std::string_view kName = "headwise: ";  // some of the library's messages start with it
  std::cout.flush();
  std::cerr << (message.starts_with(kName) ? "" : kName) << printable_lines(message) << '\n';
}

/// LibTorch's own handler adds the time and a place in the source.
struct PlainWarnings : c10::WarningHandler {
  void process(const c10::Warning& warning) override { tell(warning.msg()); }
};

int fail(std::string_view message) {
  tell(message);
  return 1;
}

int fail_for_memory(const char* kind) {
  return fail(c10::str("out of ", kind, "; try a smaller batch, length or model"));
}

int run(int argc, char** argv) {
  CLI::App app("Trainable multi-head attention for LibTorch.", "headwise");
  app.set_version_flag("--version", "headwise " HEADWISE_VERSION);
  app.footer("Example:\n  headwise train reverse --out runs/reverse");
  app.require_subcommand(1);
  for (const Command& command : {kTrainCommand, kResumeCommand, kSweepCommand, kPlotCommand,
                                 kEvalCommand, kGenerateCommand, kInspectCommand, kExportCommand,
                                 kAttendCommand, kCompareCommand, kBenchCommand, kTuneCommand}) {
    CLI::App* parser = app.add_subcommand(command.name, command.summary);
    command.attach(*parser->footer(std::string("Examples:\n") + command.examples));
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0 && app.get_subcommands().empty() && !app.remaining().empty()) {
      return fail("'" + app.remaining().front() + "' is not a command; see headwise --help");
    }
    std::ostringstream complaint;  // it repeats what was typed
    const int status = app.exit(error, std::cout, complaint);
    std::cerr << printable_lines(complaint.str());
    return status;
  }
  return std::cout.flush() ? 0 : fail("cannot write to standard output");
}

}  // namespace

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // so that a file-size limit is an error like a full disk
  PlainWarnings warnings;
  const c10::WarningUtils::WarningHandlerGuard handling(&warnings);
  try {
    return run(argc, argv);
  } catch (const c10::OutOfMemoryError&) {
    return fail_for_memory("GPU memory");
  } catch (const std::bad_alloc&) {
    return fail_for_memory("memory");
  } catch (const c10::Error& error) {
    return error.msg().find("DefaultCPUAllocator") == std::string::npos ? fail(error.msg())
                                                                        : fail_for_memory("memory");
  } catch (const std::exception& error) {
    return fail(error.what());
  }
}
