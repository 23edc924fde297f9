// Tensors from any of the files that PyTorch's users keep them in.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>

namespace headwise {

/// All of a file's tensors, by name, on the CPU. The file is safetensors, or is from Python's
/// `torch.save` or from C++ `torch::save`; its content tells which, and nothing in it is run.
/// `path` may also be an index of shards, whose name ends in `.index.json`, or a Hugging Face
/// folder.
///
/// Nested dicts and lists give dotted names, such as `model.layers.0.weight`, and a lone tensor is
/// called `0`. Whatever is not a tensor is left out. Tensors that shared memory still do.
///
/// Throws c10::Error if the file cannot be read or is damaged. For a whole pickled model, or the
/// format from before torch 1.6, the message has a line of Python that converts it.
std::map<std::string, at::Tensor> load_tensors(const std::filesystem::path& path);

}  // namespace headwise
