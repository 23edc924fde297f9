// NumPy's format: a magic word, a version, the header's length, a Python dict, then the data.
#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <numeric>
#include <regex>

#include "arrays/read_array.h"

namespace headwise::arrays {
namespace {

constexpr std::size_t kLongestNpyHeader = 4096;

const std::map<std::string, at::ScalarType> kNpyTypes{
    {"f2", at::kHalf},  {"f4", at::kFloat},  {"f8", at::kDouble}, {"i1", at::kChar},
    {"i2", at::kShort}, {"i4", at::kInt},    {"i8", at::kLong},   {"b1", at::kByte},
    {"u1", at::kByte},  {"u2", at::kUInt16}, {"u4", at::kUInt32}, {"u8", at::kUInt64}};

}  // namespace

at::Tensor parse_npy(std::string_view bytes, const std::string& source) {
  const auto require = [&](bool holds, const auto&... fault) {
    TORCH_CHECK(holds, source, " cannot be read as .npy: ", fault...);
  };
  require(bytes.size() >= 12 && bytes[6] >= 1 && bytes[6] <= 3, "its version is not 1, 2 or 3");
  const std::size_t start = bytes[6] == 1 ? 10 : 12;
  std::size_t length = 0;
  for (std::size_t i = start; i-- > 8;) {
    length = length << 8 | static_cast<unsigned char>(bytes[i]);
  }
  require(length <= std::min(kLongestNpyHeader, bytes.size() - start), "its header is too long");
  const auto field = [&, header = std::string(bytes.substr(start, length))](const char* pattern,
                                                                            const char* what) {
    std::smatch match;
    require(std::regex_search(header, match, std::regex(pattern)), "its header lacks ", what);
    return match.str(1);
  };
  const std::string type = field(R"('descr':\s*'([<>|=]\w+)')", "a plain type");
  require(kNpyTypes.contains(type.substr(1)), "its type ", type, " is not a real number's");
  std::vector<std::int64_t> sizes =
      sizes_in(field(R"('shape':\s*\(([\d, L]{0,100})\))", "a shape"));
  std::vector<std::int64_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  if (field(R"('fortran_order':\s*(True|False))", "an order") == "True") {
    std::ranges::reverse(sizes);
    std::ranges::reverse(order);
  }

  const std::string_view data = bytes.substr(start + length);
  const std::int64_t width = type.back() - '0';
  std::int64_t needed = width;
  for (const std::int64_t size : sizes) {
    require(size > 0 && !c10::mul_overflows(needed, size, &needed),
            "its shape is empty or impossibly large");
  }
  require(needed == std::ssize(data), "its shape needs ", needed, " bytes, not ", data.size());
  const at::Tensor raw = at::empty({needed / width, width}, at::kByte);
  std::ranges::copy(data, static_cast<char*>(raw.data_ptr()));
  const at::Tensor values = (type[0] == '>' ? raw.flip(1) : raw).view(kNpyTypes.at(type.substr(1)));
  return values.view(sizes).permute(order).to(at::kDouble);
}

}  // namespace headwise::arrays
