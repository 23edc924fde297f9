#include "arrays/read_array.h"

#include <ATen/ops/atleast_2d.h>
#include <ATen/ops/tensor.h>
#include <fcntl.h>

#include "headwise/io/tensors.h"
#include "io/files.h"
#include "text/encoding.h"
#include "text/pattern.h"
#include "text/unicode.h"

namespace headwise::arrays {
namespace {

constexpr std::uint64_t kLargestFile = 64 << 20;
constexpr std::int64_t kLargestTensor = 1 << 28;  // a saved view can be far larger than its file
constexpr std::int64_t kMostCells = 1 << 22;
constexpr std::int64_t kMostLines = 1 << 17;

template <class Named>
const auto& choose_array(const Named& arrays, const std::string& name, const std::string& role,
                         const std::string& source) {
  const text::Pattern like_role("(?i)" + (role[0] == 'w' ? "w_?" + role.substr(1) : role));
  auto found = arrays.find(name.empty() ? role : name);
  std::vector<std::string> names;
  for (auto entry = arrays.begin(); entry != arrays.end() && names.size() < 20; ++entry) {
    const bool suits = arrays.size() == 1 || like_role.matches(entry->first);
    found = found == arrays.end() && name.empty() && suits ? entry : found;
    names.push_back(io::brief(entry->first));
  }
  TORCH_CHECK(found != arrays.end(), source, " has no array named ", name.empty() ? role : name,
              "; write FILE:NAME to choose among [", c10::Join(", ", names), "]");
  return found->second;
}

void flatten(const io::Json& value, at::IntArrayRef shape, const std::string& place,
             std::vector<double>& numbers) {
  if (shape.empty()) {
    const auto number =
        value.is_number()
            ? std::optional(value.get<double>())
            : parse_number(value.is_string() ? value.get<std::string>() : value.dump());
    TORCH_CHECK(number.has_value(), place, " has ", io::brief(value), ", which is not a number");
    numbers.push_back(*number);
    return;
  }
  TORCH_CHECK(value.is_array() && std::ssize(value) == shape[0], place, " must be a list of ",
              shape[0], " like the first, but is ", io::brief(value));
  for (std::size_t i = 0; i < value.size(); ++i) {
    flatten(value[i], shape.slice(1), shape.size() > 1 ? c10::str(place, "[", i, "]") : place,
            numbers);
  }
}

at::Tensor from_json(const io::Json& value, const std::string& source) {
  std::vector<std::int64_t> shape;
  for (const io::Json* inner = &value; inner->is_array(); inner = &inner->front()) {
    TORCH_CHECK(!inner->empty(), source, " has an empty list");
    shape.push_back(std::ssize(*inner));
  }
  std::vector<double> numbers;
  flatten(value, shape, source, numbers);
  return at::tensor(numbers).view(shape);
}

Array from_text(const std::string& text, const std::string& source, const std::string& name,
                const std::string& role, const TableOptions& options) {
  std::int64_t cells = 0;
  for (std::size_t i = 1; i < text.size(); ++i) {
    const bool is_after_word = text[i] == ' ' && std::isalnum(text[i - 1] & 0xff) != 0;
    cells += is_after_word || std::string_view(",;|\t\n").find(text[i]) < 5 ? 1 : 0;
  }
  TORCH_CHECK(cells <= kMostCells && std::ranges::count(text, '\n') <= kMostLines, source,
              " has over ", kMostCells, " cells or ", kMostLines, " lines; save it as .npy");
  Array array;
  io::Json lists;
  if (options.separator == 0) {
    const bool is_json = text[std::min(text.find_first_not_of(" \t\n"), text.size())] == '{';
    array.values = parse_printed_tensor(text, source);
    lists = is_json ? io::parse_json(io::without_python_words(text, /*as_null=*/false), source,
                                     io::Comments::Allowed)
                    : parse_lists(text, source, array.notes);
  }
  if (lists.is_null()) {
    TORCH_CHECK(name.empty(), source, " holds one array, which has no name");
    return array.values.defined() ? array : parse_table(text, source, options);
  }
  array.values =
      from_json(choose_array(lists.get_ref<io::Json::object_t&>(), name, role, source), source);
  return array;
}

Array from_file(const std::filesystem::path& path, const std::string& name, const std::string& role,
                const TableOptions& options) {
  const std::string source = path.string();
  const bool is_named_so = text::Pattern(R"(.*\.(?:safetensors|pth?|ckpt))").matches(source);
  const std::string bytes = is_named_so ? "" : io::File(path, O_RDONLY).read_all(kLargestFile);
  const bool is_zip = bytes.starts_with("PK\3\4");
  TORCH_CHECK(!source.ends_with(".npz"), source, " is an archive of .npy files; unzip it");
  if (is_named_so || (is_zip && bytes.find("/data.pkl") != std::string::npos) ||
      bytes.rfind("\0\0\0\0{", 4, 5) == 4) {
    const at::Tensor tensor = choose_array(load_tensors(path), name, role, source);
    TORCH_CHECK(!tensor.is_complex(), source, " holds complex numbers");
    TORCH_CHECK(tensor.numel() <= kLargestTensor, source, " holds ", tensor.numel(),
                " numbers, but the limit is ", kLargestTensor);
    return {tensor.to(at::kDouble)};
  }
  if (bytes.starts_with("\x93NUMPY")) {
    TORCH_CHECK(name.empty(), source, " holds one array, which has no name");
    return {parse_npy(bytes, source)};
  }
  return from_text(with_plain_numbers(text::decode_file(bytes, source, options.encoding)), source,
                   name, role, options);
}

}  // namespace

Array parse_inline(std::string_view typed, const std::string& source) {
  std::string text = with_plain_numbers(text::valid_utf8(typed));
  Array array{parse_printed_tensor(text, source)};
  if (array.values.defined()) {
    return array;
  }
  if (const io::Json lists = parse_lists(text, source, array.notes); !lists.is_null()) {
    const auto& named = lists.get_ref<const io::Json::object_t&>();
    array.values = at::atleast_2d(from_json(choose_array(named, "", source, source), source));
    return array;
  }
  std::ranges::replace(text, ';', '\n');
  const char separator = text.find(',') == std::string::npos ? ' ' : ',';
  array = parse_table(text, source, {.separator = separator, .skip = 0, .labels = 0});
  TORCH_CHECK(array.notes.empty(), source, " must hold only numbers");
  return {array.values};
}

Array read_array(const std::string& argument, const std::string& role,
                 const TableOptions& options) {
  std::error_code too_long;  // numbers may be longer than any file name
  for (const std::size_t end : {argument.size(), argument.rfind(':')}) {
    if (const std::string file = argument.substr(0, end); std::filesystem::exists(file, too_long)) {
      Array array =
          from_file(file, argument.substr(std::min(end + 1, argument.size())), role, options);
      array.file = file;
      return array;
    }
  }
  const std::string plain = with_plain_numbers(text::valid_utf8(argument));
  TORCH_CHECK(plain.find_first_of(",; \t\n[") != std::string::npos || parse_number(plain), role,
              " is neither a file nor numbers: ", argument);
  return parse_inline(plain, role);
}

}  // namespace headwise::arrays
