#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

namespace headwise::io {

using Json = nlohmann::json;

enum class Comments : std::uint8_t { Refused, Allowed };

/// Throws, naming `source`, on bad syntax, a key given twice, or nesting deeper than 64.
Json parse_json(std::string_view text, const std::string& source,
                Comments comments = Comments::Refused);

/// A value as an error message shows it: on one line, and cut if it is long.
std::string brief(const Json& value);

}  // namespace headwise::io
