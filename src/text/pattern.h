#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace headwise::text {

/// A regular expression of ICU's, for valid UTF-8.
class Pattern {
 public:
  /// Throws if `expression` is not a valid one.
  explicit Pattern(const std::string& expression);

  /// `text`, cut before and after each match.
  std::vector<std::string_view> split(std::string_view text) const;
  /// What it matches at the start of `text`, which may be nothing.
  std::string_view prefix_of(std::string_view text) const;
  /// Whether it can match all of `text`.
  bool matches(std::string_view text) const;

 private:
  std::shared_ptr<const void> compiled_;
};

}  // namespace headwise::text
