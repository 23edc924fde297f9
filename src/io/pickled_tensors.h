// The tensors that the pickle of a PyTorch archive describes.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace headwise::io {

/// Gives the bytes of the storage that has this key, as a tensor of uint8.
using ReadStorage = std::function<at::Tensor(const std::string& key)>;

/// Named as `load_tensors` describes. `path` is for the messages.
std::map<std::string, at::Tensor> pickled_tensors(std::string_view pickle,
                                                  const ReadStorage& read_storage,
                                                  const std::filesystem::path& path);

/// Advice for a message: Python that loads `path`, applies `change`, and saves a copy beside it.
std::string python_that_converts(const std::filesystem::path& path, const std::string& change);

}  // namespace headwise::io
