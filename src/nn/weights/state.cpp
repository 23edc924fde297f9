#include "nn/weights/state.h"

#include <c10/util/StringUtil.h>

namespace headwise::nn {

void check_state(const std::string& owner, const StateDict& expected, const StateDict& given) {
  std::vector<std::string> faults;
  for (const auto& [name, wanted] : expected) {
    const auto found = given.find(name);
    if (found == given.end() || !found->second.defined()) {
      faults.push_back(name + " is missing");
    } else if (const at::Tensor& tensor = found->second; tensor.sizes() != wanted.sizes()) {
      faults.push_back(c10::str(name, " must be ", wanted.sizes(), ", but is ", tensor.sizes()));
    } else if (!tensor.is_floating_point()) {
      faults.push_back(c10::str(name, " must be a float tensor, but is ", tensor.scalar_type()));
    } else if (tensor.is_meta() || tensor.layout() != at::kStrided) {
      faults.push_back(name + " must be a dense tensor that holds data");
    }
  }
  for (const auto& entry : given) {
    if (!expected.contains(entry.first)) {
      faults.push_back(entry.first + " is not expected");
    }
  }
  TORCH_CHECK(faults.empty(), owner, ": cannot load the weights: ", c10::Join("; ", faults));
}

StateDict parameters_by_name(const torch::nn::Module& module) {
  StateDict parameters;
  for (const auto& parameter : module.named_parameters()) {
    parameters.emplace(parameter.key(), parameter.value().detach());
  }
  return parameters;
}

void load_parameters(const std::string& owner, torch::nn::Module& module, const StateDict& given) {
  const StateDict parameters = parameters_by_name(module);
  check_state(owner, parameters, given);
  for (const auto& [name, parameter] : parameters) {
    parameter.copy_(given.at(name).detach());
  }
}

}  // namespace headwise::nn
