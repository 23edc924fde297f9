#include "io/json.h"

#include <c10/util/Exception.h>

#include <set>
#include <vector>

namespace headwise::io {
namespace {

constexpr std::size_t kDeepestNesting = 64;

/// A first pass that keeps nothing. To check and build at once, the parser would take time
/// quadratic in the number of objects.
void check_keys_and_nesting(std::string_view text, const std::string& source,
                            bool ignore_comments) {
  std::vector<std::set<std::string>> keys(kDeepestNesting + 1);  // of the open object at each depth
  const auto check = [&](std::size_t depth, Json::parse_event_t event, const Json& parsed) {
    if (event == Json::parse_event_t::object_start || event == Json::parse_event_t::array_start) {
      TORCH_CHECK(depth < kDeepestNesting, source, " nests deeper than ", kDeepestNesting);
      keys[depth + 1].clear();
    } else if (event == Json::parse_event_t::key) {
      TORCH_CHECK(keys[depth].insert(parsed.get<std::string>()).second, source, " gives the key ",
                  brief(parsed), " twice");
    }
    return false;
  };
  try {
    std::ignore = Json::parse(text, check, /*allow_exceptions=*/true, ignore_comments);
  } catch (const Json::exception& error) {
    TORCH_CHECK(false, source, " is not valid JSON: ", reason_of(error));
  }
}

}  // namespace

Json parse_json(std::string_view text, const std::string& source, Comments comments) {
  const bool ignore_comments = comments == Comments::Allowed;
  // The parser would take a zero byte for the end, and ignore what follows.
  TORCH_CHECK(text.find('\0') == std::string_view::npos, source,
              " is not valid JSON: it has a zero byte");
  check_keys_and_nesting(text, source, ignore_comments);
  return Json::parse(text, nullptr, /*allow_exceptions=*/true, ignore_comments);
}

std::string without_python_words(std::string_view text, bool as_null) {
  std::string strict;
  strict.reserve(text.size());
  for (bool in_string = false; !text.empty();) {
    std::size_t size = in_string && text[0] == '\\' ? 2 : 1;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      size = !in_string && text.starts_with(word) ? word.size() : size;
    }
    const std::string_view piece = text.substr(0, size);
    if (size <= 2) {
      strict += piece;
    } else {
      strict += as_null ? "null" : c10::str('"', piece, '"');
    }
    in_string = in_string != (piece == "\"");
    text.remove_prefix(piece.size());
  }
  return strict;
}

std::string reason_of(const Json::exception& error) {
  const std::string message = error.what();
  return message.substr(message.find(' ') + 1, 300);
}

const Json& field(const Json& object, const char* key) {
  static const Json kNull;
  return object.contains(key) ? object[key] : kNull;
}

std::string brief(const Json& value) {
  constexpr std::size_t kLongest = 80;
  const std::string text = printable_json(value);
  std::size_t end = kLongest;
  while (end < text.size() && (text[end] & 0xc0) == 0x80) {  // inside a character
    ++end;
  }
  return end < text.size() ? text.substr(0, end) + "..." : text;
}

std::string printable_json(const Json& value, int indent) {
  std::string text;
  for (const char byte : value.dump(indent, ' ', false, Json::error_handler_t::replace)) {
    const auto code = static_cast<unsigned char>(byte);
    if (code == 0x7f || (code < 0xa0 && text.ends_with('\xc2'))) {  // U+007F to U+009F
      text.resize(text.size() - (code == 0x7f ? 0 : 1));
      text += c10::str("\\u00", std::hex, +code);
    } else {
      text += byte;
    }
  }
  return text;
}

}  // namespace headwise::io
