#include "text/pattern.h"

#include <c10/util/Exception.h>
#include <unicode/regex.h>

namespace headwise::text {
namespace {

/// Runs `search(matcher, status)` over `text`, whose places count bytes.
template <class Search>
void run_matcher(const void* compiled, std::string_view text, const Search& search) {
  constexpr std::int32_t kMostSteps = 2000;  // of 10,000 operations each, for one match
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUTextPointer input(utext_openUTF8(nullptr, text.data(), text.size(), &status));
  const std::unique_ptr<icu::RegexMatcher> matcher(
      static_cast<const icu::RegexPattern*>(compiled)->matcher(status));
  if (matcher) {
    matcher->reset(input.getAlias()).setTimeLimit(kMostSteps, status);
    search(*matcher, status);
  }
  TORCH_CHECK(U_SUCCESS(status), "a regular expression failed on this text: ", u_errorName(status));
}

}  // namespace

Pattern::Pattern(const std::string& expression) {
  UErrorCode status = U_ZERO_ERROR;
  compiled_.reset(icu::RegexPattern::compile(icu::UnicodeString::fromUTF8(expression), 0, status));
  TORCH_CHECK(U_SUCCESS(status), "the regular expression ", expression,
              " is not supported: ", u_errorName(status));
}

void Pattern::split(std::string_view text,
                    const std::function<void(std::string_view)>& on_piece) const {
  std::int64_t done = 0;
  const auto cut_at = [&](std::int64_t end) {
    if (end > done) {
      on_piece(text.substr(done, end - done));
      done = end;
    }
  };
  run_matcher(compiled_.get(), text, [&](icu::RegexMatcher& matcher, UErrorCode& status) {
    while (matcher.find(status) != 0) {
      cut_at(matcher.start64(status));
      cut_at(matcher.end64(status));
      if (matcher.end64(status) > matcher.start64(status)) {
        matcher.reset(done, status);  // so that the next match has its own steps
      }
    }
  });
  cut_at(std::ssize(text));
}

std::string_view Pattern::prefix_of(std::string_view text) const {
  std::int64_t end = 0;
  run_matcher(compiled_.get(), text, [&](icu::RegexMatcher& matcher, UErrorCode& status) {
    end = matcher.lookingAt(status) != 0 ? matcher.end64(status) : 0;
  });
  return text.substr(0, end);
}

bool Pattern::matches(std::string_view text) const {
  bool found = false;
  run_matcher(compiled_.get(), text, [&](icu::RegexMatcher& matcher, UErrorCode& status) {
    found = matcher.matches(status) != 0;
  });
  return found;
}

}  // namespace headwise::text
