// The safetensors file format, which Python reads and writes with the package of that name.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>

namespace headwise {

/// All of a file's tensors, by name, on the CPU. Throws c10::Error, naming the file and the
/// fault, if it cannot be read, is not well formed, or has a checksum that it does not match. No
/// size in the file is taken on trust.
std::map<std::string, at::Tensor> load_safetensors(const std::filesystem::path& path);

/// The free text in a file's header, without its checksum. Throws if the header is not well formed.
std::map<std::string, std::string> load_safetensors_metadata(const std::filesystem::path& path);

/// Writes tensors of any device and stride, with a checksum. A file already at `path` is replaced
/// only once the new one is whole and on the disk. Throws c10::Error if it cannot be written.
void save_safetensors(const std::filesystem::path& path,
                      const std::map<std::string, at::Tensor>& tensors,
                      const std::map<std::string, std::string>& metadata = {});

}  // namespace headwise
