// What a command checks of its outputs before it starts work.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace headwise::program {

/// Throws if `path` is one of the `inputs`, cannot be written, or has the extension of a format
/// other than `format`, such as "svg". An empty path is no output.
void check_output(const std::filesystem::path& path, const std::string& format,
                  const std::vector<std::string>& inputs = {});

bool is_same_file(const std::filesystem::path& a, const std::filesystem::path& b);

/// Whether `path` is a run's folder, or one of the files that a run writes into `own_folder`. It
/// says so, as it is meant for `read_corpus`.
bool belongs_to_a_run(const std::filesystem::path& path, const std::filesystem::path& own_folder);

/// The run that a model's directory is, or whose best model it is.
std::filesystem::path run_of(const std::filesystem::path& model);

}  // namespace headwise::program
