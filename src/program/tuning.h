// Makes a GPU's profile. A kernel that faults takes its whole process with it, so a child runs it.
#pragma once

#include "ops/attention/backends/profile.h"

namespace headwise::program {

/// How long one case may take. The first may include compiling the kernel's PTX for a new GPU.
constexpr std::int64_t kTuningTimeout = 90;

/// Checks and times the kernel, and makes the result this process's profile. Throws if the child is
/// stopped by something that is not the kernel's fault, such as a lack of memory.
std::shared_ptr<const ops::Profile> tune(at::Device device, std::int64_t timeout = kTuningTimeout);

/// What the child does.
void tune_for_the_parent(at::Device device, std::int64_t timeout);

/// Writes it into the user's cache, and returns the file.
std::filesystem::path store_profile(const ops::Profile& profile, at::Device device);

/// The kernel's fault, with all that a bug report needs.
std::string fault_report(const ops::Profile& profile, at::Device device);

/// Tunes a GPU that could run the kernel and has no profile. It prints what goes wrong, and goes
/// on.
void tune_if_new(at::Device device);

}  // namespace headwise::program
