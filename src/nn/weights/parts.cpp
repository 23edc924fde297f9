#include "nn/weights/parts.h"

#include <ATen/ops/cat.h>
#include <c10/util/StringUtil.h>
#include <torch/utils.h>

namespace headwise::nn {

NamedParts parts_of(const torch::nn::Module& module, const std::string& prefix) {
  NamedParts weights;
  if (const auto* attention = dynamic_cast<const MultiHeadAttentionBase*>(&module)) {
    for (const auto& [name, parts] : parts_of(*attention, WeightLayout::Separate)) {
      weights[prefix + name] = parts;
    }
    return weights;
  }
  for (const auto& parameter : module.named_parameters(/*recurse=*/false)) {
    weights[prefix + parameter.key()] = {parameter.value()};
  }
  for (const auto& child : module.named_children()) {
    weights.merge(parts_of(*child.value(), prefix + child.key() + "."));
  }
  return weights;
}

at::DimVector stacked_sizes(const Parts& parts) {
  at::DimVector sizes(parts.front().sizes());
  if (parts.size() > 1) {
    sizes[0] *= std::ssize(parts);
  }
  return sizes;
}

StateDict copies_of(const NamedParts& weights) {
  const torch::NoGradGuard no_grad;
  StateDict state;
  for (const auto& [name, parts] : weights) {
    state[name] = parts.size() == 1 ? parts[0].clone(at::MemoryFormat::Contiguous) : at::cat(parts);
  }
  return state;
}

void load_parts(const std::string& owner, const NamedParts& weights, const StateDict& given) {
  std::vector<std::string> faults;
  for (const auto& [name, parts] : weights) {
    const at::DimVector sizes = stacked_sizes(parts);
    const auto found = given.find(name);
    if (found == given.end() || !found->second.defined()) {
      faults.push_back(name + " is missing");
    } else if (const at::Tensor& tensor = found->second; tensor.sizes() != at::IntArrayRef(sizes)) {
      faults.push_back(
          c10::str(name, " must be ", at::IntArrayRef(sizes), ", but is ", tensor.sizes()));
    } else if (!tensor.is_floating_point()) {
      faults.push_back(c10::str(name, " must be a float tensor, but is ", tensor.scalar_type()));
    } else if (tensor.is_meta() || tensor.layout() != at::kStrided) {
      faults.push_back(name + " must be a dense tensor that holds data");
    }
  }
  for (const auto& entry : given) {
    if (!weights.contains(entry.first)) {
      faults.push_back(entry.first + " is not expected");
    }
  }
  TORCH_CHECK(faults.empty(), owner, ": cannot load the weights: ", c10::Join("; ", faults));
  for (const auto& [name, parts] : weights) {
    const at::Tensor whole = given.at(name).detach();
    const Parts values = parts.size() == 1 ? Parts{whole} : whole.chunk(std::ssize(parts));
    for (std::size_t i = 0; i < parts.size(); ++i) {
      parts[i].detach().copy_(values[i]);
    }
  }
}

}  // namespace headwise::nn
