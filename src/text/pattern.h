#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace headwise::text {

/// A Unicode-aware regular expression.
class Pattern {
 public:
  /// Throws if `expression` is not a valid one.
  explicit Pattern(const std::string& expression);

  /// Valid UTF-8 `text`, cut before and after each match.
  std::vector<std::string_view> split(std::string_view text) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace headwise::text
