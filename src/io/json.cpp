#include "io/json.h"

#include <c10/util/Exception.h>

#include <set>
#include <vector>

namespace headwise::io {
namespace {

constexpr std::size_t kDeepestNesting = 64;

/// A first pass that builds nothing, and throws at the first fault.
class Validator : public nlohmann::json_sax<Json> {
 public:
  explicit Validator(const std::string& source) : source_(source) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(std::size_t /*size*/) override { return descend(); }
  bool start_array(std::size_t /*size*/) override { return descend(); }
  bool end_object() override { return ascend(); }
  bool end_array() override { return ascend(); }

  bool key(string_t& name) override {
    TORCH_CHECK(keys_.back().insert(name).second, source_, " gives the key ", brief(name),
                " twice");
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    TORCH_CHECK(false, source_, " is not valid JSON: ", reason_of(error));
  }

 private:
  bool descend() {
    TORCH_CHECK(keys_.size() < kDeepestNesting, source_, " nests deeper than ", kDeepestNesting);
    keys_.emplace_back();
    return true;
  }
  bool ascend() {
    keys_.pop_back();
    return true;
  }

  const std::string& source_;
  std::vector<std::set<std::string>> keys_;
};

}  // namespace

Json parse_json(std::string_view text, const std::string& source, Comments comments) {
  const bool ignore_comments = comments == Comments::Allowed;
  // The parser would take a zero byte for the end, and ignore what follows.
  TORCH_CHECK(text.find('\0') == std::string_view::npos, source,
              " is not valid JSON: it has a zero byte");
  Validator validator(source);
  Json::sax_parse(text, &validator, Json::input_format_t::json, /*strict=*/true, ignore_comments);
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
