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
  const std::string text =
      value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

}  // namespace headwise::io
