#include <iostream>

#include "io/json.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/table.h"
#include "program/tuning.h"

namespace headwise::program {
namespace {

class TuneCommand {
 public:
  void declare(CLI::App& parser) {
    machine_.declare(parser);
    add_count(parser, "--timeout", timeout_, "Seconds after which a case counts as hung");
    parser.add_flag("--json", json_, "Prints the profile as it is stored");
    parser.add_flag("--for-the-parent", is_child_)->group("");
  }

  void run() const {
    const at::Device device = machine_.apply();
    if (is_child_) {
      return tune_for_the_parent(device, timeout_);
    }
    if (const ops::Refusal refusal =
            device.is_cuda() ? ops::why_flash_cannot_run_on(device) : "needs a GPU") {
      const std::string words = c10::str("There is nothing to tune on ", describe(device),
                                         ": headwise's own CUDA kernel ", *refusal);
      std::cout << (json_ ? io::Json{{"unavailable", words}}.dump() : words) << '\n';
      return;
    }
    const std::shared_ptr<const ops::Profile> profile = tune(device, timeout_);
    if (json_) {
      std::cout << ops::profile_as_json(*profile, device) << '\n';
    } else if (profile->fault.empty()) {
      print_times(*profile, device);
    }
    if (!profile->fault.empty()) {
      std::cerr << fault_report(*profile, device) << '\n';
    }
    const std::string path = store_profile(*profile, device);
    (json_ ? std::cerr : std::cout) << "The profile is in " << printable(path) << '\n';
    if (!profile->fault.empty()) {
      throw CLI::RuntimeError(1);
    }
  }

 private:
  static void print_times(const ops::Profile& profile, at::Device device) {
    std::cout << "headwise's own CUDA kernel, the flash backend, agrees with the reference on "
              << describe(device) << ".\nThese are the milliseconds of a call in bfloat16.\n\n";
    std::vector<std::vector<std::string>> lines{{"kind", "length", "width", "forward: flash",
                                                 "torch", "auto takes", "with backward: flash",
                                                 "torch", "auto takes"}};
    for (const auto& [cell, forward, both] : profile.rows) {
      lines.push_back({std::string(cell.kind_name()), c10::str(cell.length), c10::str(cell.width)});
      for (const ops::Milliseconds& ms : {forward, both}) {
        lines.back().insert(lines.back().end(), {rounded(ms.flash), rounded(ms.torch),
                                                 ms.flash_wins() ? "flash" : "torch"});
      }
    }
    print_table(std::cout, lines);
    std::cout << '\n';
  }

  MachineFlags machine_;
  std::int64_t timeout_ = kTuningTimeout;
  bool json_ = false;
  bool is_child_ = false;
};

}  // namespace

void add_tune_command(CLI::App& app) {
  add_command<TuneCommand>(app, "tune",
                           "Checks and times headwise's CUDA kernel, so that this GPU can use it",
                           "  headwise tune\n  headwise tune --device cuda:1 --json");
}

}  // namespace headwise::program
