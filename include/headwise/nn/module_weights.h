// Saving and loading the weights of any module, headwise's or not.
#pragma once

#include <torch/nn/module.h>

#include <filesystem>
#include <string>

#include "headwise/nn/projections.h"

namespace headwise {

/// Copies tensors into the parameters and buffers of `module`, which keep their types and devices.
///
/// Only the names below `prefix`, such as "model" or "encoder.layers.0", are used, and all of those
/// must be. headwise's modules inside `module` take every layout that they know. The `module.` and
/// `_orig_mod.` that PyTorch's wrappers add are seen through, and a tied weight needs only one of
/// its names. Throws c10::Error, with the module unchanged, if the tensors do not fit.
void load_module(torch::nn::Module& module, const StateDict& state, const std::string& prefix = "");

/// The same from any file that `load_tensors` reads.
void load_module(torch::nn::Module& module, const std::filesystem::path& path,
                 const std::string& prefix = "");

/// Writes the parameters and buffers as safetensors, with multi-head attention in the `Separate`
/// layout. Throws as `save_safetensors` does.
void save_module(const torch::nn::Module& module, const std::filesystem::path& path);

}  // namespace headwise
