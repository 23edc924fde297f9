#include "program/text_flags.h"

#include "io/files.h"
#include "program/outputs.h"
#include "program/table.h"

namespace headwise::program {
namespace {

/// With what lies behind links and what file managers left, as a run of format 1 or 2 took it.
std::optional<Corpus> with_strays(const std::vector<std::string>& texts,
                                  const std::string& encoding, const PathFilter& is_left_out) {
  std::vector<std::filesystem::path> files;
  try {
    for (const std::string& text : texts) {
      const bool is_folder = std::filesystem::is_directory(text);
      for (const auto& file : is_folder ? io::files_below(text, is_left_out)
                                        : std::vector<std::filesystem::path>{text}) {
        // This throws for a pipe, which can be read only once.
        if (std::filesystem::file_size(file) > 0) {
          files.push_back(file);
        }
      }
    }
    return read_corpus(files, encoding);
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

void say_what_was_read(const Corpus& corpus, std::ostream& report) {
  constexpr std::size_t kMostListed = 20;
  const std::size_t count = corpus.files.size();
  report << "Read " << corpus.tokens.numel() << " characters from " << count
         << (count == 1 ? " file:\n" : " files:\n");
  for (std::size_t i = 0; i < std::min(count, kMostListed); ++i) {
    report << "  " << printable(corpus.files[i].path.string()) << '\n';
  }
  report << (count > kMostListed ? c10::str("  and ", count - kMostListed, " more\n") : "");
}

}  // namespace

Corpus read_texts(const std::vector<std::string>& texts, const std::string& encoding,
                  const std::filesystem::path& own_folder, std::ostream& report,
                  const std::string& stored) {
  const PathFilter of_a_run = [&](const std::filesystem::path& path) {
    return belongs_to_a_run(path, own_folder);
  };
  const bool has_folder = std::ranges::any_of(
      texts, [](const std::string& text) { return std::filesystem::is_directory(text); });
  std::optional<Corpus> corpus =
      has_folder && !stored.empty() ? with_strays(texts, encoding, of_a_run) : std::nullopt;
  if (!corpus || corpus->fingerprint != stored) {
    corpus.reset();
    corpus = read_corpus({texts.begin(), texts.end()}, encoding, of_a_run);
  }
  if (has_folder || texts.size() > 1) {
    say_what_was_read(*corpus, report);
  }
  return *corpus;
}

}  // namespace headwise::program
