// Python's pickle format, read as plain data. A pickle is a program that builds objects by calling
// what it names; here each such call is only written down.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace headwise::io {

struct PickleValue {
  enum class Kind : std::uint8_t {
    Other,    // None, bytes, or text or a number that is too long
    Integer,  // or a bool
    Float,    // `text` is as Python writes it
    Text,
    Global,      // a class or a function; `text` is its module, a dot and its name
    Collection,  // a tuple, list, set or dict
    Call,        // what `callable` gives for `arguments`
    Persistent,  // stored outside the pickle, under the id in `items[0]`
  };

  Kind kind = Kind::Other;
  std::int64_t integer = 0;
  std::string text;
  std::vector<const PickleValue*> items;
  std::vector<const PickleValue*> keys_and_values;  // alternately
  const PickleValue* callable = nullptr;
  const PickleValue* arguments = nullptr;
  const PickleValue* state = nullptr;  // an object's attributes
};

/// The values may refer to one another in any way, cycles included.
struct Pickle {
  std::deque<PickleValue> values;
  const PickleValue* root = nullptr;
};

/// Reads protocols 2 to 5. Throws, naming `source`, if the pickle is damaged or has more than
/// 2^23 instructions.
Pickle parse_pickle(std::string_view bytes, const std::string& source);

}  // namespace headwise::io
