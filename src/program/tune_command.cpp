// Makes a GPU's profile. A kernel that faults takes its whole process with it, so a child runs it.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <iostream>

#include "bench/layer_tuning.h"
#include "bench/tuning.h"
#include "io/files.h"
#include "io/json.h"
#include "ops/layers/gpu_layers.h"
#include "os/process.h"
#include "program/commands.h"
#include "program/flags.h"
#include "program/printing.h"

namespace headwise::program {
namespace {

/// How long one case may take. The first may include compiling the kernel's PTX for a new GPU.
constexpr std::int64_t kTuningTimeout = 90;
/// The child starts a line with this before each case, and with no case after it before the
/// profile.
constexpr std::string_view kCaseMark = "\ncase: ";

struct ChildRun {
  std::string last_case;  // empty where the kernel was not running
  std::string output;     // since that case began
  int signal = 0;
};

ChildRun run_child(at::Device device, std::int64_t timeout) {
  const std::string command =
      c10::str("exec ", os::own_program().string(), " tune --for-the-parent", " --device ", device,
               " --timeout ", timeout, " 2>&1");
  std::FILE* pipe = popen(command.c_str(), "re");  // NOLINT(bugprone-command-processor): all ours
  TORCH_CHECK(pipe != nullptr, "cannot start a process: ", std::strerror(errno));
  ChildRun child;
  for (int byte = std::fgetc(pipe); byte != EOF; byte = std::fgetc(pipe)) {
    child.output += static_cast<char>(byte);
  }
  const int status = pclose(pipe);
  child.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  if (const std::size_t mark = child.output.rfind(kCaseMark); mark != std::string::npos) {
    std::istringstream rest(child.output.substr(mark + kCaseMark.size()));
    std::getline(rest, child.last_case);
    child.output = {std::istreambuf_iterator<char>(rest), {}};
  }
  return child;
}

std::string how_it_ended(const ChildRun& child, std::int64_t timeout) {
  if (child.signal == SIGALRM) {
    return c10::str("it hung for ", timeout, " s");
  }
  std::string words = child.output.substr(0, child.output.find('\n'));
  if (constexpr std::string_view kProgram = "headwise: "; words.starts_with(kProgram)) {
    words.erase(0, kProgram.size());
  }
  if (child.signal == 0) {
    return words.empty() ? "it ended without a word" : words;
  }
  return c10::str("it crashed (", strsignal(child.signal), ")", words.empty() ? "" : ": ", words);
}

void tune_for_the_parent(at::Device device, std::int64_t timeout) {
  std::signal(SIGALRM, SIG_DFL);  // which ends the process, even one that waits for the GPU
  const auto begin = [&](const std::string& name) {
    alarm(timeout);
    std::cout << kCaseMark << name << '\n' << std::flush;
  };
  ops::use_profile(device, nullptr);  // an earlier fault would keep the kernel from running
  ops::Profile profile;
  try {
    const auto checking = [&](const std::string& name) { begin("checking " + name); };
    const auto timing = [&](const std::string& name) { begin("timing " + name); };
    if (!ops::why_flash_cannot_run_on(device)) {
      bench::check_cuda_kernel(device, checking);
      profile.rows = bench::time_grid(device, timing);
    }
    bench::check_gpu_layers(device, checking);
    for (std::size_t i = 0; i < ops::kGpuLayers.size(); ++i) {
      timing(std::string(ops::kGpuLayers.at(i)));
      profile.layers.push_back(bench::time_layer(static_cast<ops::GpuLayer>(i), device));
    }
  } catch (const c10::Error& error) {  // the allocator, CUDA and cuBLAS each have their own words
    for (const char* words : {"out of memory", "ALLOC_FAILED"}) {
      if (error.msg().find(words) != std::string::npos) {
        begin("");
        TORCH_CHECK(false, "the GPU has too little free memory");
      }
    }
    throw;
  }
  begin("");
  std::cout << ops::profile_as_json(profile, device) << '\n' << std::flush;
}

/// Checks and times the kernels, and makes the result this process's profile. Throws if the child
/// is stopped by something that is not the kernel's fault, such as a lack of memory.
std::shared_ptr<const ops::Profile> tune(at::Device device, std::int64_t timeout) {
  const ChildRun child = run_child(device, timeout);
  auto profile = ops::parse_profile(child.output.substr(0, child.output.find('\n')), device);
  if (!profile) {
    const bool was_stopped = child.signal == SIGINT || child.signal == SIGTERM ||
                             child.signal == SIGHUP || child.signal == SIGKILL;
    TORCH_CHECK(!child.last_case.empty() && !was_stopped, "the kernel could not be checked: ",
                was_stopped ? strsignal(child.signal) : how_it_ended(child, timeout));
    profile = std::make_shared<ops::Profile>(
        ops::Profile{c10::str("while ", child.last_case, ", ", how_it_ended(child, timeout))});
  }
  ops::use_profile(device, profile);
  return profile;
}

std::filesystem::path store_profile(const ops::Profile& profile, at::Device device) {
  std::filesystem::path path = ops::profile_path(device);
  TORCH_CHECK(!path.empty(), "cannot store the profile: neither XDG_CACHE_HOME nor HOME is set");
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  TORCH_CHECK(!error, "cannot store the profile in ", path.string(), ": ", error.message());
  io::write_atomically(path, ops::profile_as_json(profile, device) + '\n');
  return path;
}

/// With all that a bug report needs.
std::string fault_report(const ops::Profile& profile, at::Device device) {
  return c10::str("A CUDA kernel of headwise's failed its check, so this GPU will use none. ",
                  "Please paste these lines into a bug report:\n  headwise " HEADWISE_VERSION ", ",
                  ops::profile_key(device), "\n  ", printable(profile.fault));
}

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
            device.is_cuda() ? ops::why_gpu_layers_cannot_run_on(device) : "need a GPU") {
      const std::string words = c10::str("There is nothing to tune on ", describe(device),
                                         ": headwise's own CUDA kernels ", *refusal);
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
    std::cout << "headwise's own CUDA kernels agree with their formulas on " << describe(device)
              << ".\nThese are the milliseconds of a call in 16 bits.\n\n";
    std::vector<std::vector<std::string>> layers{
        {"layer", "with backward: fused", "torch", "takes"}};
    for (const ops::LayerRow& row : profile.layers) {
      layers.push_back({std::string(row.name()), rounded(row.fused_ms), rounded(row.torch_ms),
                        row.fused_wins() ? "fused" : "torch"});
    }
    print_table(std::cout, layers);
    std::cout << '\n';
    if (const ops::Refusal refusal = ops::why_flash_cannot_run_on(device)) {
      std::cout << "The flash backend " << *refusal << ".\n";
      return;
    }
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

void tune_if_new(at::Device device) {
  if (ops::why_gpu_layers_cannot_run_on(device) || ops::profile_of(device)) {
    return;
  }
  std::cerr << "Checking and timing headwise's own kernels, once for this GPU\n";
  try {
    const std::shared_ptr<const ops::Profile> profile = tune(device, kTuningTimeout);
    if (!profile->fault.empty()) {
      std::cerr << fault_report(*profile, device) << '\n';
    }
    store_profile(*profile, device);
  } catch (const c10::Error& error) {
    TORCH_WARN(error.msg());
  }
}

const Command kTuneCommand{
    declare_and_run<TuneCommand>, "tune",
    "Checks and times headwise's CUDA kernels, so that this GPU can use them",
    "  headwise tune\n  headwise tune --device cuda:1 --json"};

}  // namespace headwise::program
