// Checked, all-or-nothing loading of named tensors.
#pragma once

#include <torch/nn/module.h>

#include "headwise/nn/projections.h"

namespace headwise::nn {

/// Throws, naming each tensor that is missing, extra, misshapen or not floating-point.
void check_state(const std::string& owner, const StateDict& expected, const StateDict& given);

/// The module's parameters by name, detached and sharing their memory.
StateDict parameters_by_name(const torch::nn::Module& module);

/// Checks `given` against the module's parameters, then copies it into them.
void load_parameters(const std::string& owner, torch::nn::Module& module, const StateDict& given);

}  // namespace headwise::nn
