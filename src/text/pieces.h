#pragma once

#include "headwise/text/tokenizer.h"

namespace headwise::text {

/// Parts of `text`, which is valid UTF-8.
std::vector<std::string_view> pieces_of(std::string_view text, Cut cut);

/// Null if it is of another kind.
inline const PieceTokenizer* as_pieces(const Tokenizer& tokenizer) {
  return dynamic_cast<const PieceTokenizer*>(&tokenizer);
}

/// The first few, such as `"é", "ß" and 3 more`.
std::string list_of(const Unseen& pieces);

/// Throws, naming them, if an input had `unseen` pieces and no others.
void check_some_is_seen(bool has_tokens, const Unseen& unseen);

}  // namespace headwise::text
