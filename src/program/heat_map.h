#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace headwise::program {

/// Draws [L,S] weights in shaded characters, with the tokens along the top and the side.
/// Where they do not fit the terminal, a cell shows the largest of several.
void print_heat_map(const at::Tensor& weights, const std::vector<std::string>& queries,
                    const std::vector<std::string>& keys);

}  // namespace headwise::program
