#include "ops/node.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>

namespace headwise::ops {
namespace {

class RuleNode : public torch::autograd::Node {
 public:
  RuleNode(const char* name, const Tensors& saved, BackwardRule rule)
      : name_(name), rule_(std::move(rule)) {
    saved_.reserve(saved.size());
    for (const at::Tensor& x : saved) {
      saved_.emplace_back(x, /*is_output=*/false);
    }
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (torch::autograd::SavedVariable& x : saved_) {
      x.reset_data();
    }
  }

 protected:
  Tensors apply(Tensors&& given) override {
    const Tensors grads = std::move(given);
    if (std::ranges::none_of(grads, &at::Tensor::defined)) {
      return Tensors(num_outputs());
    }
    std::vector<bool> needed(num_outputs());
    for (std::size_t i = 0; i < needed.size(); ++i) {
      needed[i] = task_should_compute_output(i);
    }
    return rule_(unpacked(), grads, needed);
  }

 private:
  Tensors unpacked() {
    const std::scoped_lock lock(mutex_);
    Tensors tensors;
    tensors.reserve(saved_.size());
    for (const torch::autograd::SavedVariable& x : saved_) {
      tensors.push_back(x.unpack());
    }
    return tensors;
  }

  const char* name_;
  BackwardRule rule_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

/// LibTorch 2.11 holds a node in a shared pointer, and 2.14 in an intrusive one.
template <class NodeType>
auto held(std::unique_ptr<NodeType> node) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, NodeType>) {
    return c10::intrusive_ptr<NodeType>(std::move(node));
  } else {
    return std::shared_ptr<NodeType>(node.release(), [](NodeType* last) { deleteNode(last); });
  }
}

}  // namespace

bool records_gradients(at::TensorList inputs) {
  return at::GradMode::is_enabled() && std::ranges::any_of(inputs, [](const at::Tensor& x) {
           return x.defined() && x.requires_grad();
         });
}

Tensors attach_node(const char* name, const Tensors& inputs, Tensors outputs, const Tensors& saved,
                    BackwardRule rule) {
  const auto node = held(std::make_unique<RuleNode>(name, saved, std::move(rule)));
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  for (at::Tensor& output : outputs) {
    if (output.defined() && output.is_view()) {  // or it would take its history from its base
      output = output.detach();
    }
    torch::autograd::set_history(output, node);
  }
  return outputs;
}

}  // namespace headwise::ops
