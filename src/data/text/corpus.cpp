#include "headwise/data/corpus.h"

#include <fcntl.h>

#include <algorithm>

#include "data/token_buffer.h"
#include "io/files.h"
#include "text/encoding.h"
#include "text/pattern.h"
#include "text/unicode.h"

namespace headwise {
namespace {

namespace fs = std::filesystem;

/// Numbers the characters as they first appear, and sorts them at the end.
class CorpusBuilder {
 public:
  explicit CorpusBuilder(const std::string& encoding) : encoding_(encoding) {}

  /// Returns whether the file held any text.
  bool add_file(io::File file) {
    std::string bytes(text::kPieceBytes, '\0');
    const auto next_piece = [&] { return std::string_view(bytes.data(), file.read(bytes)); };
    bool has_text = false;
    text::decode(next_piece, file.path(), encoding_, [&](std::u32string_view characters) {
      if (!characters.empty()) {
        add(std::exchange(has_text, true) || last_ == '\n' ? U"" : U"\n");
        add(characters);
        last_ = characters.back();
      }
    });
    if (has_text) {
      files_.push_back({file.path(), tokens_.size()});
    }
    return has_text;
  }

  Corpus finish() && {
    std::u32string sorted = seen_;
    std::ranges::sort(sorted);
    std::vector<std::int64_t> renumbered(sorted.size());
    for (std::int32_t token = 0; token < std::ssize(sorted); ++token) {
      renumbered[token_of_[sorted[token]]] = token;
    }
    tokens_.renumber(renumbered);
    const std::string fingerprint =
        c10::str(tokens_.size(), " characters with hash ", std::hex, hash_);
    return {std::move(tokens_).finish(), std::make_shared<PieceTokenizer>(text::to_utf8(sorted)),
            fingerprint, files_};
  }

 private:
  void add(std::u32string_view characters) {
    piece_.resize(characters.size());
    std::int64_t* next = piece_.data();
    std::uint64_t hash = hash_;
    for (const char32_t character : characters) {
      std::int32_t& token = token_of_[character];
      if (token < 0) {
        token = static_cast<std::int32_t>(seen_.size());
        seen_ += character;
      }
      *next++ = token;
      hash = (hash ^ character) * 0x100000001b3;  // FNV-1a
    }
    hash_ = hash;
    tokens_.append(piece_, std::ssize(seen_));
  }

  const std::string& encoding_;
  std::vector<std::int32_t> token_of_ = std::vector<std::int32_t>(0x110000, -1);
  std::u32string seen_;
  std::vector<std::int64_t> piece_;
  std::vector<Corpus::File> files_;
  data::TokenBuffer tokens_;
  std::uint64_t hash_ = 0xcbf29ce484222325;
  char32_t last_ = '\n';
};

/// Whether `path`, which is listed below `folder`, is no part of its text. It says so.
bool is_stray(const fs::path& path, const fs::path& folder) {
  static const text::Pattern kOfFileManagers(
      R"((?i)(?:eh)?thumbs\w*\.db|desktop\.ini|__MACOSX|Icon\r|\$RECYCLE\.BIN|)"
      R"(System Volume Information|lost\+found|~\$.*|.*:Zone\.Identifier)");
  const bool is_outside = fs::is_symlink(path) && *fs::relative(path, folder).begin() == "..";
  if (!is_outside && !kOfFileManagers.matches(text::valid_utf8(path.filename().string()))) {
    return false;
  }
  TORCH_WARN(path.string(), is_outside ? " is a link out of its folder" : " is a file manager's",
             ", and is left out of the text");
  return true;
}

}  // namespace

Corpus read_corpus(const std::vector<fs::path>& sources, const std::string& encoding,
                   const PathFilter& is_left_out) {
  TORCH_CHECK(!sources.empty(), "no text was given");
  CorpusBuilder builder(encoding);
  for (const fs::path& source : sources) {
    if (source == "-") {
      TORCH_CHECK(builder.add_file(io::File::standard_input()), "standard input is empty");
    } else if (fs::is_directory(source)) {
      bool has_text = false;
      const auto is_no_text = [&](const fs::path& path) {
        return is_stray(path, source) || (is_left_out && is_left_out(path));
      };
      for (const fs::path& file : io::files_below(source, is_no_text)) {
        has_text = builder.add_file({file, O_RDONLY}) || has_text;
      }
      TORCH_CHECK(has_text, "the folder ", source.string(), " is empty: it holds no text");
    } else {
      TORCH_CHECK(builder.add_file({source, O_RDONLY}), source.string(), " is empty");
    }
  }
  return std::move(builder).finish();
}

}  // namespace headwise
