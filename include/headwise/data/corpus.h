#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "headwise/text/tokenizer.h"

namespace headwise {

struct Corpus {
  struct File {
    std::filesystem::path path;
    std::int64_t end = 0;  ///< The number of tokens in this file and those before it.
  };

  /// 1-D, in an integer type that may be narrow.
  at::Tensor tokens;
  std::shared_ptr<const Tokenizer> tokenizer;
  /// Equal for equal text, however it was encoded or divided into files.
  std::string fingerprint;
  std::vector<File> files;

  /// `files`; or one file, if they do not add up to `tokens`.
  std::vector<File> whole_files() const {
    const bool add_up = !files.empty() && files.back().end == tokens.numel();
    return add_up ? files : std::vector<File>{{"", tokens.numel()}};
  }
};

using PathFilter = std::function<bool(const std::filesystem::path&)>;

/// Reads files, folders and "-" for standard input, with a line end between files. A folder gives
/// all files below it by name, except what is hidden, empty, left by a file manager, linked from
/// outside it, or `is_left_out`. CRLF and CR become LF. The tokens are the characters that occur,
/// in the order of their code points.
///
/// A byte order mark decides a file's encoding. Without one it is `encoding`, any name that iconv
/// knows, or else UTF-8. Throws c10::Error for a file that is unreadable, empty, binary or wrongly
/// encoded.
Corpus read_corpus(const std::vector<std::filesystem::path>& sources,
                   const std::string& encoding = "", const PathFilter& is_left_out = {});

/// The same text in another tokenizer's tokens. Throws as `Tokenizer::encode` does; but given
/// `unseen`, a tokenizer of characters counts there those that it lacks, and leaves them out.
Corpus retokenize(const Corpus& corpus, std::shared_ptr<const Tokenizer> tokenizer,
                  Unseen* unseen = nullptr);

}  // namespace headwise
