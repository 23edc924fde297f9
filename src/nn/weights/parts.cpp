#include "nn/weights/parts.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/util/StringUtil.h>
#include <torch/utils.h>

namespace headwise::nn {

namespace {

/// Adds `faults` to `all`; of many, only the first few and a count of the rest.
void add_briefly(std::vector<std::string>& all, std::vector<std::string> faults, const char* kind) {
  constexpr std::size_t kMostNamed = 3;
  if (const std::size_t count = faults.size(); count > 2 * kMostNamed) {
    faults.resize(kMostNamed);
    faults.push_back(c10::str(count - kMostNamed, " more are ", kind));
  }
  all.insert(all.end(), faults.begin(), faults.end());
}

}  // namespace

at::Tensor Gates::place_for(const MultiHeadAttentionBase& module) {
  const at::Tensor& own = module.head_gate();
  const at::Tensor like = parts_of(module, Projection::Output, Term::Weight)[0];
  const at::Tensor place = own.defined() && own.requires_grad()
                               ? own
                               : at::empty({module.options.num_heads()}, like.options());
  return places_.emplace_back(&module, place).second;
}

void Gates::set() const {
  for (const auto& [module, gate] : places_) {
    const_cast<MultiHeadAttentionBase*>(module)->set_head_gate(gate);
  }
}

void reset_gains(const torch::nn::Module& module) {
  for (const auto& parameter : module.named_parameters()) {
    if (parameter.key().ends_with("q_gain") || parameter.key().ends_with("k_gain")) {
      parameter->detach().fill_(1);
    }
  }
}

std::vector<std::int64_t> stacked_sizes(const Parts& parts) {
  std::vector<std::int64_t> sizes = parts.front().sizes().vec();
  for (std::size_t i = 1; i < parts.size(); ++i) {
    sizes[0] += parts[i].size(0);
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

std::string faults_in(const NamedParts& weights, const StateDict& given) {
  std::vector<std::string> unsuitable;
  std::vector<std::string> missing;
  std::vector<std::string> extra;
  for (const auto& [name, parts] : weights) {
    const std::vector<std::int64_t> sizes = stacked_sizes(parts);
    const auto found = given.find(name);
    if (found == given.end() || !found->second.defined()) {
      missing.push_back(name + " is missing");
    } else if (const at::Tensor& tensor = found->second; tensor.sizes() != at::IntArrayRef(sizes)) {
      unsuitable.push_back(
          c10::str(name, " must be ", at::IntArrayRef(sizes), ", but is ", tensor.sizes()));
    } else if (parts[0].is_floating_point()
                   ? !tensor.is_floating_point()
                   : !at::canCast(tensor.scalar_type(), parts[0].scalar_type())) {
      unsuitable.push_back(c10::str(
          name, " must be ",
          parts[0].is_floating_point() ? "a float tensor" : toString(parts[0].scalar_type()),
          ", but is ", tensor.scalar_type()));
    } else if (!holds_data(tensor)) {
      unsuitable.push_back(name + " must be a dense tensor that holds data");
    }
  }
  for (const auto& entry : given) {
    if (!weights.contains(entry.first)) {
      extra.push_back(entry.first.substr(0, 200) + " is not expected");
    }
  }
  std::vector<std::string> faults;
  add_briefly(faults, unsuitable, "unsuitable");
  add_briefly(faults, missing, "missing");
  add_briefly(faults, extra, "not expected");
  return c10::Join("; ", faults);
}

void load_parts(const std::string& owner, const NamedParts& weights, const StateDict& given) {
  const std::string faults = faults_in(weights, given);
  TORCH_CHECK(faults.empty(), owner, ": cannot load the weights: ", faults);
  for (const auto& [name, parts] : weights) {
    const at::Tensor whole = given.at(name).detach();
    std::int64_t row = 0;
    for (const at::Tensor& part : parts) {
      part.detach().copy_(parts.size() == 1 ? whole : whole.narrow(0, row, part.size(0)));
      row += part.dim() > 0 ? part.size(0) : 0;
    }
  }
}

}  // namespace headwise::nn
