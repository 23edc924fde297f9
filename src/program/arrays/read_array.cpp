#include "program/arrays/read_array.h"

#include <ATen/ops/tensor.h>
#include <fcntl.h>

#include "headwise/io/tensors.h"
#include "io/files.h"
#include "io/json.h"
#include "program/arrays/number.h"
#include "text/decoder.h"

namespace headwise::arrays {
namespace {

namespace fs = std::filesystem;

/// A saved view can have far more elements than its file has bytes.
constexpr std::int64_t kLargestTensor = std::int64_t{1} << 28;

template <class Named>
const auto& choose_array(const Named& arrays, const std::string& name, const std::string& role,
                         const std::string& source) {
  const auto found = arrays.find(name.empty() ? role : name);
  if (found == arrays.end() && name.empty() && arrays.size() == 1) {
    return arrays.begin()->second;
  }
  std::vector<std::string> names;
  for (auto entry = arrays.begin(); entry != arrays.end() && names.size() < 20; ++entry) {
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
    TORCH_CHECK(number.has_value(), place, " is ", io::brief(value), ", not a number");
    numbers.push_back(*number);
    return;
  }
  TORCH_CHECK(value.is_array() && std::ssize(value) == shape[0], place, " must be a list of ",
              shape[0], " like the first, but is ", io::brief(value));
  for (std::size_t i = 0; i < value.size(); ++i) {
    flatten(value[i], shape.slice(1), c10::str(place, "[", i, "]"), numbers);
  }
}

/// Python's json module writes NaN and the infinities as bare words, which JSON does not allow.
io::Json parse_python_json(std::string_view text, const std::string& source) {
  std::string strict;
  bool in_string = false;
  while (!text.empty()) {
    std::size_t length = in_string && text[0] == '\\' ? 2 : 1;
    const char* quote = "";
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && text.starts_with(word)) {
        length = word.size();
        quote = "\"";
      }
    }
    in_string = in_string != (text[0] == '"');
    strict.append(quote).append(text.substr(0, length)).append(quote);
    text.remove_prefix(std::min(length, text.size()));
  }
  return io::parse_json(strict, source, io::Comments::Allowed);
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

/// Numbers are ASCII, so for text that is not Unicode any 8-bit encoding gives the same array.
std::string decode_table(const std::string& bytes, const std::string& source) {
  try {
    return text::decode_file(bytes, source);
  } catch (const c10::Error&) {
    return text::decode_file(bytes, source, "ISO-8859-1");
  }
}

at::Tensor from_file(const fs::path& path, const std::string& name, const std::string& role,
                     Labels* labels) {
  const std::string source = path.string();
  const auto from_tensors = [&] {
    const at::Tensor tensor = choose_array(load_tensors(path), name, role, source);
    TORCH_CHECK(!tensor.is_complex(), source, " holds complex numbers");
    TORCH_CHECK(tensor.numel() <= kLargestTensor, source, " holds ", tensor.numel(),
                " numbers, but the limit is ", kLargestTensor);
    return tensor.to(at::kDouble);
  };
  if (path.extension() == ".safetensors" || path.extension() == ".pt" ||
      path.extension() == ".pth" || path.extension() == ".ckpt") {
    return from_tensors();
  }
  const std::string bytes = io::File(path, O_RDONLY).read_all(kLargestArrayFile);
  const bool is_zip = bytes.starts_with("PK\3\4");
  TORCH_CHECK(!is_zip || bytes.find("/data.pkl") != std::string::npos, source,
              " is a zip archive, such as .npz or .xlsx; save the matrix as .npy or CSV");
  if (is_zip || (bytes.size() > 8 && bytes.compare(4, 5, std::string_view("\0\0\0\0{", 5)) == 0)) {
    return from_tensors();
  }
  const bool is_npy = bytes.starts_with("\x93NUMPY");
  const std::string text = is_npy ? "" : decode_table(bytes, source);
  const std::size_t start = text.find_first_not_of(" \t\n");
  if (path.extension() == ".json" ||
      (start != std::string::npos && (text[start] == '[' || text[start] == '{'))) {
    const io::Json json = parse_python_json(text, source);
    if (json.is_object()) {
      return from_json(choose_array(json.get_ref<const io::Json::object_t&>(), name, role, source),
                       source);
    }
    TORCH_CHECK(name.empty(), source, " holds one array, which has no name");
    return from_json(json, source);
  }
  TORCH_CHECK(name.empty(), source, " holds one array, which has no name");
  return is_npy ? parse_npy(bytes, source) : parse_table(text, source, labels);
}

}  // namespace

at::Tensor read_array(const std::string& argument, const std::string& role, Labels* labels) {
  std::error_code too_long;  // numbers may be longer than any file name
  if (fs::exists(argument, too_long)) {
    return from_file(argument, "", role, labels);
  }
  const std::size_t colon = argument.rfind(':');
  if (colon != std::string::npos && fs::exists(argument.substr(0, colon), too_long)) {
    return from_file(argument.substr(0, colon), argument.substr(colon + 1), role, labels);
  }
  if (argument.starts_with("[[")) {
    return from_json(parse_python_json(argument, role), role);
  }
  const bool is_one_word = argument.find_first_of(",; \t\n[") == std::string::npos;
  TORCH_CHECK(!is_one_word || parse_number(argument), role,
              " is neither a file nor numbers: ", argument);
  return parse_inline(argument, role);
}

}  // namespace headwise::arrays
