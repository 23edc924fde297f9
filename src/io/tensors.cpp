// `torch.save` and `torch::save` both write a zip archive: a pickle, and a record for each storage.
#include "headwise/io/tensors.h"

#include <ATen/ops/empty.h>
#include <caffe2/serialize/inline_container.h>
#include <fcntl.h>

#include <array>
#include <set>

#include "headwise/io/safetensors.h"
#include "io/files.h"
#include "io/json.h"
#include "io/pickled_tensors.h"

namespace headwise {
namespace {

/// PyTorch compresses no tensor, so this only bounds a file that was made to fill the memory.
constexpr std::uint64_t kMostExpansion = 100;

class Archive {
 public:
  explicit Archive(const io::File& file)
      : source_(file.path().string()), bytes_left_(kMostExpansion * file.size()) {
    zip_ = reading([&] { return std::make_unique<Zip>(source_); });
    TORCH_CHECK(!has("byteorder") || as_text(read("byteorder")) == "little", source_,
                " was saved on a big-endian machine, which is not supported");
  }

  bool has(const std::string& name) {
    return reading([&] { return zip_->hasRecord(name); });
  }

  at::Tensor read(const std::string& name) {
    TORCH_CHECK(has(name), source_, " is not a whole PyTorch archive: it has no record ",
                io::brief(name));
    const std::size_t size = reading([&] { return zip_->getRecordSize(name); });
    TORCH_CHECK(size <= bytes_left_, source_, " unpacks to more than ", kMostExpansion,
                " times its size");
    bytes_left_ -= size;
    at::Tensor bytes = at::empty({static_cast<std::int64_t>(size)}, at::kByte);
    if (size > 0) {
      reading([&] { zip_->getRecord(name, bytes.data_ptr(), size); });
    }
    return bytes;
  }

  static std::string_view as_text(const at::Tensor& bytes) {
    return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
  }

 private:
  using Zip = caffe2::serialize::PyTorchStreamReader;

  /// LibTorch's own messages name neither the file nor a cause that its owner would know.
  template <class Read>
  std::invoke_result_t<Read> reading(const Read& read) const {
    try {
      return read();
    } catch (const c10::Error&) {
      TORCH_CHECK(false, source_,
                  " is damaged or cut short, or is a zip archive that PyTorch did not write");
    }
  }

  std::string source_;
  std::uint64_t bytes_left_;
  std::unique_ptr<Zip> zip_;
};

using NamedTensors = std::map<std::string, at::Tensor>;

NamedTensors tensors_in_file(const std::filesystem::path& path) {
  io::File file(path, O_RDONLY);
  std::array<char, 9> first{};
  const std::string_view start(first.data(), file.read(first));
  const bool starts_a_header = start.ends_with(std::string_view("\0\0\0\0{", 5));  // safetensors'
  TORCH_CHECK(starts_a_header || !start.starts_with('\x80'), path.string(),
              " is a bare pickle, as torch.save wrote before torch 1.6. If it is from there, ",
              io::python_that_converts(path, ""));
  if (starts_a_header || !start.starts_with("PK\3\4")) {
    return load_safetensors(path);
  }
  Archive archive(file);
  const at::Tensor pickle = archive.read("data.pkl");
  return io::pickled_tensors(
      Archive::as_text(pickle), [&](const std::string& key) { return archive.read("data/" + key); },
      path);
}

NamedTensors tensors_in_shards(const std::filesystem::path& index_file) {
  constexpr std::uint64_t kLargestIndex = 64 << 20;
  const std::string source = index_file.string();
  const io::Json index =
      io::parse_json(io::File(index_file, O_RDONLY).read_all(kLargestIndex), source);
  std::set<std::string> shards;
  io::reading(source, [&] {
    for (const io::Json& shard : index.at("weight_map")) {
      shards.insert(shard.get<std::string>());
    }
  });
  NamedTensors all;
  for (const std::string& shard : shards) {
    TORCH_CHECK(shard.find('/') == std::string::npos, source, " names the shard ", io::brief(shard),
                ", which is not in its own folder");
    NamedTensors tensors = tensors_in_file(index_file.parent_path() / shard);
    all.merge(tensors);
    TORCH_CHECK(tensors.empty(), source, ": ", io::brief(tensors.begin()->first),
                " is in more than one shard");
  }
  return all;
}

}  // namespace

NamedTensors load_tensors(const std::filesystem::path& path) {
  if (std::error_code is_absent; !std::filesystem::is_directory(path, is_absent)) {
    return path.string().ends_with(".index.json") ? tensors_in_shards(path) : tensors_in_file(path);
  }
  for (const char* name : {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                           "pytorch_model.bin.index.json"}) {
    if (std::filesystem::exists(path / name)) {
      return load_tensors(path / name);
    }
  }
  TORCH_CHECK(
      false, path.string(),
      " has no weights: neither model.safetensors nor pytorch_model.bin, whole or in shards");
}

}  // namespace headwise
