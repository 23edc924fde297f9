#include "os/process.h"

#include <c10/util/Exception.h>
#include <sched.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <map>

namespace headwise::os {
namespace {

volatile std::sig_atomic_t first_signal = 0;
std::atomic<bool> are_caught = false;

}  // namespace

std::function<void()> catch_stop_signals() {
  std::map<int, struct sigaction> before;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    sigaction(signal, nullptr, &before[signal]);
    const bool is_under_nohup = signal == SIGHUP && before[signal].sa_handler == SIG_IGN;
    if (!is_under_nohup && !are_caught) {
      struct sigaction action{};
      action.sa_handler = [](int number) {
        first_signal = first_signal != 0 ? first_signal : number;
      };
      action.sa_flags = SA_RESTART | (signal == SIGINT ? SA_RESETHAND : 0);
      sigaction(signal, &action, nullptr);
    }
  }
  if (are_caught.exchange(true)) {
    return [] {};
  }
  return [before] {
    for (const auto& [signal, action] : before) {
      sigaction(signal, &action, nullptr);
    }
    first_signal = 0;
    are_caught = false;
  };
}

int stop_signal() { return first_signal; }

bool try_to_lock(int descriptor, const std::filesystem::path& name) {
  const int reason = flock(descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
  TORCH_CHECK(reason == 0 || reason == EWOULDBLOCK, "cannot lock ", name.string(), ": ",
              std::generic_category().message(reason));
  return reason == 0;
}

void schedule_as_batch_work() {
  const sched_param no_priority{};
  sched_setscheduler(0, SCHED_BATCH, &no_priority);
}

std::filesystem::path own_program() { return c10::str("/proc/", getpid(), "/exe"); }

}  // namespace headwise::os
