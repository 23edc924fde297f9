// Saving and loading the weights of any module, headwise's or not.
#pragma once

#include <torch/nn/module.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "headwise/nn/projections.h"

namespace headwise {

/// Copies tensors into the parameters and buffers of `module`, which keep their types and devices.
///
/// Only the names below `prefix`, such as "model" or "encoder.layers.0", are used, and all of those
/// must be. headwise's modules inside `module` take every layout that they know. The `module.` and
/// `_orig_mod.` that PyTorch's wrappers add are seen through, and a tied weight needs only one of
/// its names. Throws c10::Error, with the module unchanged, if the tensors do not fit.
void load_module(torch::nn::Module& module, const StateDict& state, const std::string& prefix = "");

/// The same from any file, index or folder that `load_tensors` reads.
void load_module(torch::nn::Module& module, const std::filesystem::path& path,
                 const std::string& prefix = "");

/// How a checkpoint meets a module halfway. An entry of a list stands for that name, and for all
/// below it: "pooler" covers "pooler.dense.weight".
struct LoadOptions {
  /// From each name in the checkpoint to the one that it is loaded under.
  std::function<std::string(std::string)> rename;
  /// As above. It applies to the new names.
  std::string prefix;
  /// The module's own names. Those that the checkpoint lacks keep their values.
  std::vector<std::string> may_be_missing;
  /// The checkpoint's own names. One that is in both lists may also have another shape.
  std::vector<std::string> may_be_unused;
};

/// What the two lists excused, under the names that they use.
struct LeftOver {
  std::vector<std::string> missing;
  std::vector<std::string> unused;
};

/// The same with those options. It also throws if `rename` gives two tensors one name.
LeftOver load_module(torch::nn::Module& module, const StateDict& state, const LoadOptions& options);
LeftOver load_module(torch::nn::Module& module, const std::filesystem::path& path,
                     const LoadOptions& options);

/// Writes the parameters and buffers as safetensors, with multi-head attention in the `Separate`
/// layout. Throws as `save_safetensors` does.
void save_module(const torch::nn::Module& module, const std::filesystem::path& path);

}  // namespace headwise
