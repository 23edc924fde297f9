#include "program/kept_flags.h"

#include "experiments/stored_run.h"
#include "text/unicode.h"

namespace headwise::program {
namespace {

namespace fs = std::filesystem;

constexpr std::array kPathFlags{"--text", "--data", "--init"};
constexpr std::array kOtherFlags{
    "--encoding",     "--columns",    "--separator",      "--headings", "--skip",
    "--alike-labels", "--save-every", "--snapshot-every", "--device",   "--threads",
    "--backend",      "--dtype",      "--cuda-graph"};

/// The name of a descriptor may lead to a file, but in another process it leads to another.
bool can_be_read_again(const std::string& path) {
  const bool names_a_descriptor = path == "-" || path == "/dev/stdin" ||
                                  path.starts_with("/dev/fd/") || path.starts_with("/proc/");
  std::error_code absent;
  return !names_a_descriptor &&
         (fs::is_regular_file(path, absent) || fs::is_directory(path, absent));
}

}  // namespace

std::string flags_to_keep(const CLI::App& parser) {
  experiments::KeptFlags kept;
  for (const char* name : kOtherFlags) {
    kept[name] = parser.get_option(name)->results();
  }
  for (const char* name : kPathFlags) {
    const std::vector<std::string>& paths = parser.get_option(name)->results();
    if (std::ranges::all_of(paths, can_be_read_again)) {
      std::ranges::transform(paths, std::back_inserter(kept[name]),
                             [](const std::string& path) { return fs::absolute(path).string(); });
    }
  }
  std::erase_if(kept, [](const auto& flag) {
    const std::string all = c10::Join(" ", flag.second);
    return all.empty() || text::valid_utf8(all) != all;  // which JSON cannot hold
  });
  return io::Json(kept).dump();
}

void recall_flags(CLI::App& parser, const fs::path& folder) {
  const train::RunFacts run = train::facts_of_run(folder);
  TORCH_CHECK(!run.identity.empty(), folder.string(), " has no ", train::kCheckpointFile,
              " to resume from");
  for (const auto& [name, values] : experiments::kept_flags(run)) {
    const auto is_it = [&wanted = name](const char* known) { return wanted == known; };
    const bool is_path = std::ranges::any_of(kPathFlags, is_it);
    if ((is_path || std::ranges::any_of(kOtherFlags, is_it)) && parser.count(name) == 0) {
      if (is_path) {
        experiments::check_still_there(name, values);
      }
      parser.get_option(name)->add_result(values)->run_callback();
    }
  }
}

}  // namespace headwise::program
