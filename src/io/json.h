#pragma once

#include <c10/util/Exception.h>
#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

namespace headwise::io {

using Json = nlohmann::json;

enum class Comments : std::uint8_t { Refused, Allowed };

/// Throws, naming `source`, on bad syntax, a key given twice, or nesting deeper than 64.
Json parse_json(std::string_view text, const std::string& source,
                Comments comments = Comments::Refused);

/// Python's json module writes NaN and the infinities as bare words, which JSON does not allow.
/// This makes them strings, or null.
std::string without_python_words(std::string_view text, bool as_null);

/// The message without its "[json.exception...]".
std::string reason_of(const Json::exception& error);

/// `object[key]`, or null if it has none.
const Json& field(const Json& object, const char* key);

/// `read()`, with any missing key or wrong type that it meets reported as a fault of `source`.
template <class Read>
auto reading(const std::string& source, const Read& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    TORCH_CHECK(false, source, " is damaged: ", reason_of(error));
  }
}

/// JSON with every control code escaped, which its standard asks only for those below U+0020.
std::string printable_json(const Json& value, int indent = -1);

/// A value as an error message shows it: on one line, and cut if it is long.
std::string brief(const Json& value);

}  // namespace headwise::io
