// A file is the header's length (8 bytes), a JSON header, and the tensors' bytes with no gaps.
#include "headwise/io/safetensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>

#include "io/checksum.h"
#include "io/files.h"
#include "io/json.h"

namespace headwise {
namespace {

using io::Json;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr std::uint64_t kLargestHeader = 100'000'000;  // the format's own limit
constexpr std::size_t kMostDimensions = 64;
constexpr const char* kMetadataKey = "__metadata__";

struct TypeName {
  std::string_view name;
  at::ScalarType type;
};
constexpr std::array<TypeName, 16> kTypeNames{{
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"C64", at::kComplexFloat},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U64", at::kUInt64},
    {"U32", at::kUInt32},
    {"U16", at::kUInt16},
    {"U8", at::kByte},
    {"BOOL", at::kBool},
}};

/// A file whose header has been checked against its size, positioned at the first tensor.
class Reader {
 public:
  explicit Reader(const std::filesystem::path& path) : file_(path, O_RDONLY) {
    const Json header = read_header();
    require(header.is_object(), "its header is not a JSON object");
    for (const auto& item : header.items()) {
      item.key() == kMetadataKey ? add_metadata(item.value())
                                 : add_tensor(item.key(), item.value());
    }
    checksum_ = metadata_.extract(io::kChecksumKey);
    std::ranges::sort(tensors_, {}, [](const Stored& x) { return std::pair(x.begin, x.end); });
    std::uint64_t next = 0;
    for (const Stored& tensor : tensors_) {
      require(tensor.begin == next, io::brief(tensor.name), " starts at byte ", tensor.begin,
              " of the data, but the tensors before it end at ", next);
      next = tensor.end;
    }
    require(next == data_bytes_, "its tensors take ", next, " bytes, but it holds ", data_bytes_,
            next > data_bytes_ ? "; it may have been cut short" : "");
  }

  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  std::map<std::string, at::Tensor> read_tensors() {
    std::map<std::string, at::Tensor> tensors;
    for (const Stored& stored : tensors_) {
      const at::Tensor tensor = at::empty(stored.shape, stored.type);
      read_exactly({static_cast<char*>(tensor.data_ptr()), tensor.nbytes()});
      // A bool that is neither 0 nor 1 would be undefined behaviour.
      tensors[stored.name] = stored.type == at::kBool ? tensor.view(at::kByte).ne(0) : tensor;
    }
    TORCH_CHECK(!checksum_ || checksum_.mapped() == io::checksum_of(tensors, metadata_),
                file_.path().string(), " is damaged: its content does not match the ",
                io::kChecksumKey, " in its metadata");
    return tensors;
  }

  std::string checksum() const { return checksum_ ? checksum_.mapped() : ""; }

 private:
  struct Stored {
    std::string name;
    at::ScalarType type;
    std::vector<std::int64_t> shape;
    std::uint64_t begin;
    std::uint64_t end;
  };

  template <class... Parts>
  void require(bool holds, const Parts&... fault) const {
    TORCH_CHECK(holds, file_.path().string(), " is not a valid safetensors file: ", fault...);
  }

  void read_exactly(std::span<char> into) {
    require(file_.read(into) == into.size(), "it ends too early");
  }

  Json read_header() {
    std::array<char, 8> start{};
    read_exactly(start);
    const auto length = std::bit_cast<std::uint64_t>(start);
    const std::uint64_t rest = std::max<std::uint64_t>(file_.size(), start.size()) - start.size();
    if (length > std::min(rest, kLargestHeader)) {
      refuse_other_formats({start.data(), start.size()});
      require(false, "its header claims ", length, " bytes, but ", rest,
              " follow, and the limit is ", kLargestHeader);
    }
    std::string text(length, ' ');
    read_exactly(text);
    data_bytes_ = rest - length;
    return io::parse_json(text, "the safetensors header of " + file_.path().string());
  }

  void refuse_other_formats(std::string_view start) const {
    const std::string path = file_.path().string();
    const bool is_pickle = start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
    TORCH_CHECK(!start.starts_with("PK\3\4") && !is_pickle, path,
                " is from torch.save or torch::save, and is not safetensors; read it with "
                "headwise::load_tensors");
    TORCH_CHECK(start != "version ", path,
                " is a Git LFS pointer, not the weights; fetch them with git lfs pull");
  }

  void add_metadata(const Json& entry) {
    require(entry.is_object() || entry.is_null(), "its metadata is not a JSON object");
    for (const auto& item : entry.items()) {
      require(item.value().is_string(), "the metadata ", io::brief(item.key()), " is not text");
      metadata_[item.key()] = item.value().get<std::string>();
    }
  }

  std::vector<std::int64_t> sizes_in(const Json& entry, const char* field,
                                     const std::string& label) const {
    const Json& list = entry[field];
    const auto is_size = [](const Json& n) {
      return n.is_number_unsigned() && n.get<std::uint64_t>() <= INT64_MAX;
    };
    require(list.is_array() && list.size() <= kMostDimensions && std::ranges::all_of(list, is_size),
            label, " has the ", field, " ", io::brief(list));
    return list.get<std::vector<std::int64_t>>();
  }

  void add_tensor(const std::string& name, const Json& entry) {
    const std::string label = "the tensor " + io::brief(name);
    require(entry.contains("dtype") && entry.contains("shape") && entry.contains("data_offsets"),
            label, " lacks a dtype, a shape or data_offsets");
    const auto* type = std::ranges::find_if(
        kTypeNames, [&](const TypeName& t) { return entry["dtype"] == std::string(t.name); });
    require(type != kTypeNames.end(), label, " has the unknown dtype ", io::brief(entry["dtype"]));
    const std::vector<std::int64_t> shape = sizes_in(entry, "shape", label);
    const std::vector<std::int64_t> offsets = sizes_in(entry, "data_offsets", label);

    auto span = static_cast<std::int64_t>(at::elementSize(type->type));
    for (const std::int64_t size : shape) {  // the strides of an empty tensor can overflow too
      require(!c10::mul_overflows(span, std::max<std::int64_t>(size, 1), &span), label,
              " has an impossibly large shape");
    }
    const std::int64_t bytes = std::ranges::count(shape, 0) > 0 ? 0 : span;
    require(offsets.size() == 2 && offsets[1] - offsets[0] == bytes, label, " needs ", bytes,
            " bytes for its shape ", at::IntArrayRef(shape), ", but its data_offsets are ",
            at::IntArrayRef(offsets));
    tensors_.push_back({name, type->type, shape, static_cast<std::uint64_t>(offsets[0]),
                        static_cast<std::uint64_t>(offsets[1])});
  }

  io::File file_;
  std::uint64_t data_bytes_ = 0;
  std::vector<Stored> tensors_;
  std::map<std::string, std::string> metadata_;
  std::map<std::string, std::string>::node_type checksum_;
};

std::string_view type_name_of(const std::string& name, const at::Tensor& tensor) {
  const auto* type = std::ranges::find(kTypeNames, tensor.scalar_type(), &TypeName::type);
  TORCH_CHECK(type != kTypeNames.end(), "headwise::save_safetensors: ", name, " is ",
              tensor.scalar_type(), ", which the format cannot hold");
  return type->name;
}

std::string header_text(const Json& header) {
  try {
    std::string text = header.dump();
    text.append((8 - text.size() % 8) % 8, ' ');
    return text;
  } catch (const Json::type_error&) {
    TORCH_CHECK(false, "headwise::save_safetensors: names and metadata must be valid UTF-8");
  }
}

}  // namespace

std::map<std::string, at::Tensor> load_safetensors(const std::filesystem::path& path) {
  return Reader(path).read_tensors();
}

std::map<std::string, std::string> load_safetensors_metadata(const std::filesystem::path& path) {
  return Reader(path).metadata();
}

std::string io::stored_checksum(const std::filesystem::path& file) try {
  return Reader(file).checksum();
} catch (const c10::Error&) {
  return "";
}

void save_safetensors(const std::filesystem::path& path,
                      const std::map<std::string, at::Tensor>& tensors,
                      const std::map<std::string, std::string>& metadata) {
  std::vector<std::pair<std::string, at::Tensor>> ordered;
  for (const auto& [name, tensor] : tensors) {
    TORCH_CHECK(name != kMetadataKey, "headwise::save_safetensors: the format reserves the name ",
                name);
    TORCH_CHECK(tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_meta(),
                "headwise::save_safetensors: ", name, " must be a dense tensor that holds data");
    ordered.emplace_back(name, tensor.detach().cpu().resolve_conj().resolve_neg().contiguous());
  }
  // The widest types go first, so that every tensor is aligned for readers that map the file.
  std::ranges::stable_sort(ordered, {}, [](const auto& x) { return -x.second.element_size(); });

  Json header{{kMetadataKey, metadata}};
  header[kMetadataKey][io::kChecksumKey] =
      io::checksum_of({ordered.begin(), ordered.end()}, metadata);
  std::vector<std::string_view> parts(2);  // the length and the header come first
  std::uint64_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    header[name] = {{"dtype", type_name_of(name, tensor)},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    parts.emplace_back(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
    offset += tensor.nbytes();
  }
  const std::string text = header_text(header);
  TORCH_CHECK(text.size() <= kLargestHeader, "headwise::save_safetensors: the header would take ",
              text.size(), " bytes, but the format's limit is ", kLargestHeader);
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{text.size()});
  parts[0] = {length.data(), length.size()};
  parts[1] = text;
  io::write_atomically(path, parts);
}

}  // namespace headwise
