// Which of a file's names stand for which of a module's tensors.
#pragma once

#include "nn/weights/parts.h"

namespace headwise::nn {

/// Whether any name starts with `prefix`.
bool has_names_below(const StateDict& given, const std::string& prefix);

/// `prefix` as `given` spells it, with a final dot and with any wrappers' names in between.
std::string prefix_in(const StateDict& given, const std::string& prefix);

/// Every parameter and buffer of `module`, under the name that `given` has or lacks for it.
NamedParts parts_named_as_in(const StateDict& given, const torch::nn::Module& module,
                             const std::string& outer_prefix, Gates& gates);

}  // namespace headwise::nn
