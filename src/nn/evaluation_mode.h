#pragma once

#include <torch/nn/module.h>
#include <torch/utils.h>

namespace headwise::nn {

/// No dropout and no gradients, until the end of the scope. Then each module has its own mode
/// again.
class EvaluationMode {
 public:
  explicit EvaluationMode(torch::nn::Module& module) : modes_{{&module, module.is_training()}} {
    for (const auto& inner : module.modules(/*include_self=*/false)) {
      modes_.emplace_back(inner.get(), inner->is_training());
    }
    module.eval();
  }
  ~EvaluationMode() {
    for (const auto& [module, was_training] : modes_) {  // a parent comes before its children
      if (module->is_training() != was_training) {
        module->train(was_training);
      }
    }
  }
  EvaluationMode(const EvaluationMode&) = delete;
  EvaluationMode& operator=(const EvaluationMode&) = delete;

 private:
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
  torch::NoGradGuard no_grad_;
};

}  // namespace headwise::nn
