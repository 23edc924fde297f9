// Arrays as NumPy and PyTorch print them, and as people write them in code. Nothing is evaluated:
// an operator or a call that could change the numbers is refused.
#include "arrays/read_array.h"
#include "text/pattern.h"

namespace headwise::arrays {
namespace {

using text::Pattern;

const Pattern kBlank(R"((?:\s++|(?:#|//).*+|/\*(?s:.*?)\*/){0,99}+)");
const Pattern kProse(R"((?:[ \t;]*+(?:(?:#|//).*+)?(?:\n[\s>]*+|\z))"
                     R"((?:(?:\p{L}[\w ,.]*+|print\(.*\)|```\w*)(?=\n|\z))?){0,99}+)");
const Pattern kName(R"(\p{L}[\w .\[\]]{0,99}+[=:]\s*+)");
const Pattern kCall(R"((?i)-?(?:\w+\.)*(?:(?:as_?)?array|matrix|\w*tensor|parameter|float\d*)\()");
const Pattern kCallEnd(R"((?:,\s*+(?:(?:dtype|device|requires_grad|grad_fn)\s*=\s*)?)"
                       R"((?:'[^']*'|"[^"]*"|<\w+>|\p{L}[\w.]*)\s*+){0,9},?\s*\))"
                       R"((?:\.(?:float|double)\(\))?)");
const Pattern kListStart(R"((?i)(?:\[|\((?=[(\[]))\s*+(?!\d+,\]))"
                         R"((?:[-+.\d\[\]("/#]|inf|nan|true|false|\w+[.(]))");

struct ListReader {
  std::string_view take(const Pattern& pattern) {
    const std::string_view found = pattern.prefix_of(rest);
    rest.remove_prefix(found.size());
    return found;
  }

  bool take(char wanted) {  // after any blanks and comments
    rest.remove_prefix(std::min(rest.find_first_not_of(" \t\n"), rest.size()));
    if (rest.starts_with('#') || rest.starts_with('/')) {
      take(kBlank);
    }
    const bool found = rest.starts_with(wanted);
    rest.remove_prefix(found ? 1 : 0);
    return found;
  }

  void require(bool holds, const char* fault) const {
    TORCH_CHECK(holds, source, ", line ", std::count(start, rest.begin(), '\n'), ": ", fault,
                " at ", io::brief(rest.substr(0, std::min<std::size_t>(rest.find('\n'), 40))));
  }

  io::Json value(int depth) {
    require(depth < 64, "the lists nest too deeply");
    if (const bool is_list = take('['); is_list || take('(')) {
      return list(is_list ? ']' : ')', depth);
    }
    std::string word(rest.substr(0, rest.find_first_of(" \t\n,;[]()#")));
    if (rest.substr(word.size()).starts_with('(') && !take(kCall).empty()) {
      const io::Json inner = value(depth + 1);
      take(' ');
      require(!take(kCallEnd).empty() && (word[0] != '-' || inner.is_number()),
              "only a dtype, a device or a gradient can follow the numbers");
      return word[0] == '-' ? io::Json(-inner.get<double>()) : inner;
    }
    const std::size_t length = word.size();
    std::erase_if(word, [](char c) { return c == '"' || c == '\''; });
    if (word.ends_with(".inf") || word.ends_with(".nan")) {  // of np, torch or math
      word = word.substr(0, word[0] == '-' ? 1 : 0) + word.substr(word.size() - 3);
    }
    const std::optional<double> number = parse_number(word);
    require(number.has_value(), word == "..." ? "the print leaves numbers out" : "no number");
    rest.remove_prefix(length);
    return number.value_or(0);
  }

  /// Commas stand between all items or none. A semicolon ends a row, and so does a line that is
  /// too short for NumPy to have wrapped it.
  io::Json list(char end, int depth) {
    io::Json rows{io::Json::array()};
    const char* line = rest.data();
    for (std::optional<bool> has_commas; !take(end);) {
      rows.back().push_back(value(depth + 1));
      const bool ends_line = depth == 0 && rows.back()[0].is_number() && rest.starts_with('\n');
      const bool ends_row = take(';') || (ends_line && rest.data() - line < 50);
      if (const bool comma = take(','); !rest.starts_with(end) && ends_row) {
        rows.push_back(io::Json::array());
        line = rest.data();
      } else if (!rest.starts_with(end)) {
        require(has_commas.value_or(comma) == comma, "a comma or a bracket is missing");
        has_commas = comma;
      }
    }
    if (rows.size() > 1 && rows.back().empty()) {
      rows.erase(rows.size() - 1);
    }
    return std::move(rows.size() == 1 ? rows[0] : rows);
  }

  const std::string& source;
  std::string_view rest;
  std::string_view::iterator start = rest.begin();
};

}  // namespace

io::Json parse_lists(std::string_view text, const std::string& source,
                     std::vector<std::string>& notes) {
  const std::string lines = c10::str('\n', text);
  ListReader reader{source, lines};
  io::Json lists;
  while (true) {
    const std::string_view prose = reader.take(kProse);
    std::string name(reader.take(kName));
    name.erase(name.find_last_not_of("=: \t\n") + 1);
    if (lists.is_null() && kCall.prefix_of(reader.rest).empty() &&
        kListStart.prefix_of(reader.rest).empty()) {
      return lists;
    }
    if (std::ranges::any_of(prose, [](unsigned char c) { return std::isalnum(c) != 0; })) {
      notes.push_back("left out the text " +
                      io::brief(prose.substr(prose.find_first_not_of("\n "))));
    }
    if (reader.rest.empty()) {
      return lists;
    }
    reader.require(lists.is_null() || !(name.empty() || lists.contains(name)),
                   "only another array, with a name of its own, can follow");
    lists[name] = reader.value(0);
  }
}

}  // namespace headwise::arrays
