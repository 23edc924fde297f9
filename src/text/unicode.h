// UTF-8 text as code points, and what Unicode says of them.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace headwise::text {

/// Exactly the code points of `text`. Throws if it is not valid UTF-8.
std::u32string from_utf8(std::string_view text, const std::string& source);
std::string to_utf8(std::u32string_view characters);

/// With U+FFFD for bytes that are not UTF-8.
std::string valid_utf8(std::string_view bytes);

/// In Unicode's NFC. Throws for 2 GiB or more.
std::string composed(std::string_view text);

/// Equal for texts that differ only in letter case or width, in how their accents are composed, or
/// in the blanks around them.
std::string folded(std::string_view text);

/// Each word or line end that is not known becomes an equivalent that is, if there is one: the
/// word composed or decomposed, or the line end as '\n'.
std::string respelled(std::string_view text, const std::function<bool(std::string_view)>& is_known);

}  // namespace headwise::text
