#include <c10/util/StringUtil.h>

#include <algorithm>

#include "headwise/nn/transformer_layers.h"
#include "nn/weights/parts.h"

namespace headwise::nn {
namespace {

/// What DataParallel, DistributedDataParallel and torch.compile put before the names of a module.
constexpr std::array kWrappers{"module.", "_orig_mod."};
constexpr std::size_t kLongestPrefix = 1000;
/// The children of multi-head attention that a layout stands for.
constexpr std::array kProjectionHolders{"linear_qkv", "linear_q", "linear_k",
                                        "linear_v",   "linear_o", "heads"};

using Renaming = std::map<std::string, std::string>;

bool are_all_below(const StateDict& given, const std::string& prefix, const std::string& inner) {
  const auto first = given.lower_bound(prefix);
  const auto end = given.lower_bound(prefix + '\xff');
  return first != end && first->first.starts_with(prefix + inner) &&
         std::prev(end)->first.starts_with(prefix + inner);
}

/// Unless the name is the module's own: it may keep all of its tensors in a child called `module`.
std::string past_wrappers(const StateDict& given, const torch::nn::Module& module,
                          const std::string& prefix) {
  for (const std::string wrapper : kWrappers) {
    if (prefix.size() < kLongestPrefix && are_all_below(given, prefix, wrapper) &&
        !std::ranges::all_of(parts_of(module),
                             [&](const auto& own) { return own.first.starts_with(wrapper); })) {
      return past_wrappers(given, module, prefix + wrapper);
    }
  }
  return prefix;
}

/// The names that PyTorch gives to a layer's children, if `given` uses those.
Renaming names_of_children(const StateDict& given, const torch::nn::Module& module,
                           const std::string& prefix) {
  if (dynamic_cast<const TransformerLayerBase*>(&module) == nullptr) {
    return {};
  }
  const bool is_decoder = dynamic_cast<const TransformerDecoderLayerImpl*>(&module) != nullptr;
  Renaming pytorch{{"attention", "self_attn"},
                   {"attention_norm", "norm1"},
                   {"cross_attention", "multihead_attn"},
                   {"cross_attention_norm", "norm2"},
                   {"mlp_in", "linear1"},
                   {"mlp_out", "linear2"},
                   {"mlp_norm", is_decoder ? "norm3" : "norm2"}};
  int lead = 0;
  for (const auto& [ours, theirs] : pytorch) {
    lead += has_names_below(given, prefix + theirs + ".") ? 1 : 0;
    lead -= has_names_below(given, prefix + ours + ".") ? 1 : 0;
  }
  return lead > 0 ? pytorch : Renaming();
}

}  // namespace

bool has_names_below(const StateDict& given, const std::string& prefix) {
  const auto first = given.lower_bound(prefix);
  return first != given.end() && first->first.starts_with(prefix);
}

std::string prefix_in(const StateDict& given, const std::string& prefix) {
  std::string spelled;
  for (const std::string_view word : c10::split(prefix, '.')) {
    const std::string part = c10::str(word, word.empty() ? "" : ".");
    const auto is_next = [&](const char* wrapper) {
      return has_names_below(given, spelled + wrapper);
    };
    while (!has_names_below(given, spelled + part) && spelled.size() < kLongestPrefix &&
           std::ranges::any_of(kWrappers, is_next)) {
      spelled += *std::ranges::find_if(kWrappers, is_next);
    }
    spelled += part;
  }
  return spelled;
}

NamedParts parts_named_as_in(const StateDict& given, const torch::nn::Module& module,
                             const std::string& outer_prefix, Gates& gates) {
  const std::string prefix = past_wrappers(given, module, outer_prefix);
  NamedParts weights;
  if (const auto* attention = dynamic_cast<const MultiHeadAttentionBase*>(&module)) {
    for (const auto& [name, parts] : parts_of(*attention, likeliest_layout(given, prefix))) {
      weights[prefix + name] = parts;
    }
    if (given.empty() ? attention->head_gate().defined() : given.contains(prefix + kGateName)) {
      weights[prefix + kGateName] = {given.empty() ? attention->head_gate()
                                                   : gates.place_for(*attention)};
    }
  }
  const bool has_layout = !weights.empty();
  for (const auto& named :
       {module.named_parameters(/*recurse=*/false), module.named_buffers(/*recurse=*/false)}) {
    for (const auto& tensor : named) {
      weights[prefix + tensor.key()] = {tensor.value()};
    }
  }
  const Renaming renaming = names_of_children(given, module, prefix);
  for (const auto& child : module.named_children()) {
    const auto renamed = renaming.find(child.key());
    const std::string& name = renamed == renaming.end() ? child.key() : renamed->second;
    // A class that derives from multi-head attention may have children beyond the layout's.
    if (!has_layout || std::ranges::count(kProjectionHolders, name) == 0) {
      weights.merge(parts_named_as_in(given, *child.value(), prefix + name + ".", gates));
    }
  }
  return weights;
}

NamedParts parts_of(const torch::nn::Module& module) {
  Gates none;
  return parts_named_as_in({}, module, "", none);
}

}  // namespace headwise::nn
