#include "ops/attention/expanded.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/node.h"

namespace headwise::ops {
namespace {

using torch::autograd::Node;

bool is_ordinary(const at::Tensor& x) {
  return x.defined() && !at::isTensorSubclassLike(x) && x.has_storage() && !has_tangent(x);
}

at::Tensor first_of_repeats(at::Tensor x) {
  for (std::int64_t dim = 0; dim < std::min<std::int64_t>(x.dim(), 4); ++dim) {
    x = x.stride(dim) == 0 && x.size(dim) > 1 ? x.narrow(dim, 0, 1) : x;
  }
  return x;
}

bool is_awaited(Node* node) {
  const auto* requests = torch::autograd::get_current_graph_task_exec_info();
  return (requests != nullptr && requests->contains(node) && requests->at(node).captures_) ||
         !node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty() ||
         !node->pre_hooks().empty() || !node->post_hooks().empty();
}

}  // namespace

at::Tensor without_repeats(const at::Tensor& x) {
  return is_ordinary(x) && !records_gradients(x) ? first_of_repeats(x) : x;
}

Shortcut shortcut_around(const at::Tensor& x) {
  if (!is_ordinary(x) || !x.grad_fn()) {
    return {};
  }
  std::vector<Node*> skipped{x.grad_fn().get()};  // which the graph keeps alive
  while (skipped.back()->name() == "UnsqueezeBackward0") {
    skipped.push_back(skipped.back()->next_edge(0).function.get());
  }
  if (skipped.back()->name() != "ExpandBackward0") {
    return {};
  }
  const torch::autograd::Edge& edge = skipped.back()->next_edge(0);
  const auto sizes = edge.function->input_metadata(edge.input_nr).shape_as_dim_vector();
  const at::Tensor values = first_of_repeats(x.detach());
  if (values.sym_numel() != c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(sizes))) {
    return {};  // the source has repeats of its own
  }
  const at::Tensor source = values.view_symint(sizes).variable_data();
  torch::autograd::impl::set_gradient_edge(source, edge);
  return {source.view(values.sizes()),
          [skipped] { return std::ranges::any_of(skipped, is_awaited); }};
}

}  // namespace headwise::ops
