// Signals that stop a run at a point where it can be saved.
#pragma once

#include <functional>

namespace headwise::train {

/// From now on Ctrl-C, SIGTERM, a hang-up and a closed pipe are only noted. A second Ctrl-C ends
/// the process. The result puts back what was there before.
std::function<void()> catch_stop_signals();

/// The first of them that came, or 0.
int stop_signal();

/// Throws `StopTraining` if one has come.
void stop_if_signalled();

}  // namespace headwise::train
