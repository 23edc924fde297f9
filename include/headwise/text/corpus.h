#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "headwise/text/tokenizer.h"

namespace headwise {

struct Corpus {
  /// 1-D, in an integer type that may be narrow.
  at::Tensor tokens;
  std::shared_ptr<const Tokenizer> tokenizer;
  /// Equal for equal text, however it was encoded or divided into files.
  std::string fingerprint;
};

using PathFilter = std::function<bool(const std::filesystem::path&)>;

/// Reads files, folders and "-" for standard input, with a line end between files. A folder gives
/// all files below it by name, through links too, except what is hidden, empty or `is_left_out`.
/// CRLF and CR become LF. The tokens are the characters that occur, in the order of their code
/// points.
///
/// A byte order mark decides a file's encoding. Without one it is `encoding`, any name that
/// iconv knows; or, if that is empty, what ICU detects, with a warning unless that is Unicode.
/// Throws c10::Error for a file that is unreadable, empty, binary or wrongly encoded.
Corpus read_corpus(const std::vector<std::filesystem::path>& sources,
                   const std::string& encoding = "", const PathFilter& is_left_out = {});

/// The same text in another tokenizer's tokens. Throws as `Tokenizer::encode` does.
Corpus retokenize(const Corpus& corpus, std::shared_ptr<const Tokenizer> tokenizer);

}  // namespace headwise
