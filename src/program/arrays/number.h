#pragma once

#include <optional>
#include <string>

namespace headwise::arrays {

/// All of `text` as a number with a decimal point. "inf", "nan", "true" and "false" count, in
/// any case, and so do a plus sign and a typographic minus.
std::optional<double> parse_number(std::string text);

}  // namespace headwise::arrays
