// The flags that a run keeps, so that it resumes with nothing typed again.
#pragma once

#include <CLI/CLI.hpp>

#include <filesystem>

namespace headwise::program {

/// For a run's notes: a JSON object with the values of each such flag that was given. Paths are
/// made absolute, and what cannot be read again, such as a pipe, is left out.
std::string flags_to_keep(const CLI::App& parser);

/// Each flag that was not given takes the values that the run in `folder` kept. Throws if there is
/// no run.
void recall_flags(CLI::App& parser, const std::filesystem::path& folder);

}  // namespace headwise::program
