// Tensors on the CPU, for the terminal or as JSON.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "experiments/attention_steps.h"
#include "io/json.h"

namespace headwise::program {

/// Draws [L,S] weights in shaded characters, with the tokens along the top and the side.
/// Where they do not fit the terminal, a cell shows the largest of several.
void print_heat_map(const at::Tensor& weights, const std::vector<std::string>& queries,
                    const std::vector<std::string>& keys);

/// Of the queries' rows and of the keys'. Either list may be empty.
struct Labels {
  std::vector<std::string> queries;
  std::vector<std::string> keys;
};

/// With any steps `after` a change beside them.
void print_steps(const experiments::AttentionSteps& steps, const experiments::AttentionSteps& after,
                 const Labels& labels, int decimals);

/// What is not finite is "Infinity", "-Infinity" or "NaN".
io::Json nested_lists(const at::Tensor& values);

/// A token as it can be shown, with its blanks visible.
std::u32string label_of(const std::string& token);

}  // namespace headwise::program
