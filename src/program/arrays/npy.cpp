// NumPy's format: a magic word, a version, the header's length, a Python dict, then the data.
#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <regex>

#include "program/arrays/read_array.h"

namespace headwise::arrays {
namespace {

constexpr std::size_t kLongestNpyHeader = 4096;

class NpyFile {
 public:
  NpyFile(std::string_view bytes, const std::string& source) : source_(source) {
    require(bytes.size() >= 12 && bytes[6] >= 1 && bytes[6] <= 3, "its version is not 1, 2 or 3");
    const std::size_t start = bytes[6] == 1 ? 10 : 12;
    std::size_t length = 0;
    for (std::size_t i = start; i-- > 8;) {
      length = length << 8 | static_cast<unsigned char>(bytes[i]);
    }
    require(length <= std::min(kLongestNpyHeader, bytes.size() - start), "its header is too long");
    header_ = bytes.substr(start, length);
    data_ = bytes.substr(start + length);
  }

  at::Tensor read() const {
    const std::string descriptor = value_of(R"('descr':\s*'([<>|=]\w+)')", "a plain type");
    const at::ScalarType type = type_of(descriptor.substr(1));
    const bool column_major = value_of(R"('fortran_order':\s*(True|False))", "an order") == "True";
    std::vector<std::int64_t> sizes = shape();
    const auto element = static_cast<std::int64_t>(at::elementSize(type));
    std::int64_t bytes = element;
    for (const std::int64_t size : sizes) {
      require(size > 0 && !c10::mul_overflows(bytes, size, &bytes),
              "its shape is empty or impossibly large");
    }
    require(bytes == std::ssize(data_),
            c10::str("its shape needs ", bytes, " bytes, but it holds ", data_.size()));

    if (column_major) {
      std::ranges::reverse(sizes);
    }
    const at::Tensor tensor = at::empty(sizes, type);
    char* const memory = static_cast<char*>(tensor.data_ptr());
    std::ranges::copy(data_, memory);
    for (std::int64_t i = 0; descriptor[0] == '>' && i < bytes; i += element) {
      std::reverse(memory + i, memory + i + element);
    }
    std::vector<std::int64_t> order(sizes.size());
    for (std::int64_t dim = 0; dim < std::ssize(order); ++dim) {
      order[dim] = column_major ? std::ssize(order) - 1 - dim : dim;
    }
    return tensor.permute(order).to(at::kDouble);
  }

 private:
  void require(bool holds, const std::string& fault) const {
    TORCH_CHECK(holds, source_, " cannot be read as .npy: ", fault);
  }

  std::string value_of(const char* pattern, const char* what) const {
    std::smatch match;
    require(std::regex_search(header_, match, std::regex(pattern)),
            c10::str("its header lacks ", what));
    return match[1];
  }

  at::ScalarType type_of(const std::string& code) const {
    static const std::map<std::string, at::ScalarType> kTypes{
        {"f2", at::kHalf},  {"f4", at::kFloat},  {"f8", at::kDouble}, {"i1", at::kChar},
        {"i2", at::kShort}, {"i4", at::kInt},    {"i8", at::kLong},   {"b1", at::kByte},
        {"u1", at::kByte},  {"u2", at::kUInt16}, {"u4", at::kUInt32}, {"u8", at::kUInt64}};
    require(kTypes.contains(code), "its type " + code + " is not a real number's");
    return kTypes.at(code);
  }

  std::vector<std::int64_t> shape() const {
    const std::string text = value_of(R"('shape':\s*\(([0-9, L]{0,100})\))", "a shape");
    std::vector<std::int64_t> sizes;
    for (std::size_t at = 0; (at = text.find_first_not_of(", L", at)) != std::string::npos;) {
      // A number that overflows leaves its size at 0, which is refused.
      at = std::from_chars(&text[at], text.data() + text.size(), sizes.emplace_back()).ptr -
           text.data();
    }
    return sizes;
  }

  const std::string& source_;
  std::string header_;
  std::string_view data_;
};

}  // namespace

at::Tensor parse_npy(std::string_view bytes, const std::string& source) {
  return NpyFile(bytes, source).read();
}

}  // namespace headwise::arrays
