#include "program/stop_signals.h"

#include <csignal>

#include "headwise/train/trainer.h"

namespace headwise::program {
namespace {

volatile std::sig_atomic_t first_signal = 0;

}  // namespace

void catch_stop_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) {
      continue;  // as under nohup
    }
    action.sa_handler = [](int number) {
      first_signal = first_signal != 0 ? first_signal : number;
    };
    action.sa_flags = SA_RESTART | (signal == SIGINT ? SA_RESETHAND : 0);
    sigaction(signal, &action, nullptr);
  }
}

int stop_signal() { return first_signal; }

void stop_if_signalled() {
  if (first_signal != 0) {
    throw StopTraining();
  }
}

}  // namespace headwise::program
