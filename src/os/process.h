#pragma once

#include <filesystem>
#include <functional>

namespace headwise::os {

/// From now on Ctrl-C, SIGTERM, a hang-up and a closed pipe are only noted. A second Ctrl-C ends
/// the process. The result puts back what was there before.
std::function<void()> catch_stop_signals();
/// The first of them that came, or 0.
int stop_signal();

/// False if another process holds the lock. It lasts as long as the descriptor is open.
bool try_to_lock(int descriptor, const std::filesystem::path& name);

/// Waking this thread, or one that it starts, then displaces no other.
void schedule_as_batch_work();

/// A link to this process's program, which holds even if the file is replaced.
std::filesystem::path own_program();

}  // namespace headwise::os
