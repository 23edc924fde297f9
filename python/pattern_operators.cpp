// The builders of patterns, and the two steps of `attention_with_lse` and `merge_attention`.
#include "headwise/ops/attention/patterns.h"
#include "operators.h"
#include "ops/attention/lse.h"

namespace headwise::python {
namespace {

std::tuple<at::Tensor, at::Tensor> apart(const at::Tensor& q, const at::Tensor& result) {
  const auto [output, lse] = ops::taken_apart(q, result);
  return {output, lse};
}

std::tuple<at::Tensor, at::Tensor> merged(at::TensorList outputs, at::TensorList lses) {
  std::vector<AttentionWithLse> parts;
  std::ranges::transform(outputs, lses, std::back_inserter(parts),
                         [](const auto&... both) { return AttentionWithLse{both...}; });
  const auto [output, lse] = merge_attention(parts);
  return {output, lse};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(headwise, library) {
  define_composite(library, "_apart(Tensor q, Tensor result) -> (Tensor, Tensor)", &apart);
  define_composite(library, "_merged(Tensor[] outputs, Tensor[] lses) -> (Tensor, Tensor)",
                   &merged);
  define_composite(library, "_prefix_lm_ranges(int length, Tensor prefix_lengths) -> Tensor",
                   &prefix_lm_ranges);
  define_composite(
      library, "_window_ranges(int length, int window, int global_tokens, Device device) -> Tensor",
      &window_ranges);
  define_composite(
      library, "_neighbourhood_ranges(int height, int width, int size, Device device) -> Tensor",
      &neighbourhood_ranges);
  define_composite(library, "_block_ranges(Tensor blocks, int block_size) -> Tensor",
                   &block_ranges);
  define_composite(
      library, "_t5_relative_bias(Tensor weight, bool bidirectional, int max_distance) -> Tensor",
      &t5_relative_bias);
  library.def("_tree_ranges(int[] parents, int prefix, Device device) -> Tensor", &tree_ranges);
}

}  // namespace headwise::python
