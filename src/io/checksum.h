// The checksum in a safetensors file's metadata; docs/checkpoints.md gives its definition.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>

namespace headwise::io {

constexpr const char* kChecksumKey = "headwise.checksum";

/// Covers the names and bytes of tensors on the CPU, and headwise's own entries of `metadata`.
std::string checksum_of(const std::map<std::string, at::Tensor>& tensors,
                        const std::map<std::string, std::string>& metadata = {});

/// What a safetensors file says that its checksum is; empty if it cannot be read, or has none.
std::string stored_checksum(const std::filesystem::path& file);

}  // namespace headwise::io
