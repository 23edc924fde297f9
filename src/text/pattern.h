#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace headwise::text {

/// A regular expression of ICU's, for valid UTF-8.
class Pattern {
 public:
  /// Throws if `expression` is not a valid one.
  explicit Pattern(const std::string& expression);

  /// Cuts `text` before and after each match.
  void split(std::string_view text, const std::function<void(std::string_view)>& on_piece) const;
  /// What it matches at the start of `text`, which may be nothing.
  std::string_view prefix_of(std::string_view text) const;
  /// Whether it can match all of `text`.
  bool matches(std::string_view text) const;

 private:
  std::shared_ptr<const void> compiled_;
};

}  // namespace headwise::text
