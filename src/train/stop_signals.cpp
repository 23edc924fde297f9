#include "train/stop_signals.h"

#include <atomic>
#include <csignal>

#include "headwise/train/trainer.h"

namespace headwise::train {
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

void stop_if_signalled() {
  if (first_signal != 0) {
    throw StopTraining();
  }
}

}  // namespace headwise::train
