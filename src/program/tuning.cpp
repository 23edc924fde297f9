#include "program/tuning.h"

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <iostream>

#include "io/files.h"
#include "program/bench/kernel_check.h"
#include "program/bench/profile_row.h"
#include "program/table.h"

namespace headwise::program {
namespace {

/// The child starts a line with this before each case, and with no case after it before the
/// profile.
constexpr std::string_view kCaseMark = "\ncase: ";

struct ChildRun {
  std::string last_case;  // empty where the kernel was not running
  std::string output;     // since that case began
  int signal = 0;
};

ChildRun run_child(at::Device device, std::int64_t timeout) {
  const std::string command = c10::str("exec /proc/", getpid(), "/exe tune --for-the-parent",
                                       " --device ", device, " --timeout ", timeout, " 2>&1");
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

/// Short calls come first, and those that a slow GPU does not reach stay with the torch backend.
std::vector<ops::ProfileRow> time_grid(at::Device device,
                                       const std::function<void(const std::string&)>& begin) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(45);
  std::vector<ops::ProfileRow> rows;
  for (const std::int64_t length : ops::kProfiledLengths) {
    for (const std::int64_t width : ops::kProfiledWidths) {
      for (std::size_t kind = 0;
           kind < ops::kCallKinds.size() && std::chrono::steady_clock::now() < deadline; ++kind) {
        const ops::ProfileCell cell{static_cast<ops::CallKind>(kind), width, length};
        begin(c10::str(cell.kind_name(), " calls of length ", length, " and width ", width));
        rows.push_back(bench::time_row(cell, device));
      }
    }
  }
  return rows;
}

}  // namespace

void tune_for_the_parent(at::Device device, std::int64_t timeout) {
  std::signal(SIGALRM, SIG_DFL);  // which ends the process, even one that waits for the GPU
  const auto begin = [&](const std::string& name) {
    alarm(timeout);
    std::cout << kCaseMark << name << '\n' << std::flush;
  };
  ops::use_profile(device, nullptr);  // an earlier fault would keep the kernel from running
  ops::Profile profile;
  try {
    bench::check_cuda_kernel(device, [&](const std::string& name) { begin("checking " + name); });
    profile.rows = time_grid(device, [&](const std::string& name) { begin("timing " + name); });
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

std::string fault_report(const ops::Profile& profile, at::Device device) {
  return c10::str("headwise's own CUDA kernel failed its check, so this GPU will not use it. ",
                  "Please paste these lines into a bug report:\n  headwise " HEADWISE_VERSION ", ",
                  ops::profile_key(device), "\n  ", printable(profile.fault));
}

void tune_if_new(at::Device device) {
  if (ops::why_flash_cannot_run_on(device) || ops::profile_of(device)) {
    return;
  }
  std::cerr << "Checking and timing headwise's own kernel, once for this GPU\n";
  try {
    const std::shared_ptr<const ops::Profile> profile = tune(device);
    if (!profile->fault.empty()) {
      std::cerr << fault_report(*profile, device) << '\n';
    }
    store_profile(*profile, device);
  } catch (const c10::Error& error) {
    TORCH_WARN(error.msg());
  }
}

}  // namespace headwise::program
