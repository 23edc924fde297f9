#include "headwise/nn/module_weights.h"

#include <set>

#include "headwise/io/safetensors.h"
#include "headwise/io/tensors.h"
#include "nn/weights/parts.h"

namespace headwise {
namespace {

StateDict names_below(const StateDict& state, const std::string& prefix) {
  return {state.lower_bound(prefix), state.lower_bound(prefix + '\xff')};
}

/// Tied weights are one tensor under several names. Drops those of its names that `given` lacks,
/// if it has any other, and throws if it gives them different values.
void drop_absent_ties(const std::string& owner, nn::NamedParts& weights, const StateDict& given) {
  using Memory = std::pair<const void*, std::vector<std::int64_t>>;
  const auto memory_of = [](const nn::Parts& parts) {
    return Memory{parts[0].const_data_ptr(), nn::stacked_sizes(parts)};
  };
  std::map<Memory, StateDict::const_iterator> first_given;
  for (const auto& [name, parts] : weights) {
    const auto found = given.find(name);
    if (found == given.end() || !nn::holds_data(found->second) || !nn::holds_data(parts[0]) ||
        parts[0].numel() == 0) {
      continue;
    }
    const auto& [first_name, first] =
        *first_given.try_emplace(memory_of(parts), found).first->second;
    const at::Tensor& other = found->second;
    TORCH_CHECK(first.is_same(other) || first.sizes() != other.sizes() ||
                    first.allclose(other.to(first), 0, 0, /*equal_nan=*/true),
                owner, ": cannot load the weights: ", first_name, " and ", name,
                " differ, but they are one tied weight in this module");
  }
  std::erase_if(weights, [&](const auto& entry) {
    return !given.contains(entry.first) && nn::holds_data(entry.second[0]) &&
           first_given.contains(memory_of(entry.second));
  });
}

/// For a checkpoint that keeps the weights below some key: the advice to name it.
std::string advice_on_prefix(const torch::nn::Module& module, const StateDict& state) {
  constexpr std::size_t kMostTried = 1000;
  std::set<std::string> tried;
  nn::Gates unused;
  for (std::size_t depth = 0; depth < 8; ++depth) {
    for (const auto& [name, tensor] : state) {
      std::size_t end = name.find('.');
      for (std::size_t i = 0; i < depth && end != std::string::npos; ++i) {
        end = name.find('.', end + 1);
      }
      const std::string prefix = name.substr(0, end + 1);
      if (end == std::string::npos || tried.size() >= kMostTried || !tried.insert(prefix).second) {
        continue;
      }
      if (nn::faults_in(nn::parts_named_as_in(state, module, prefix, unused),
                        names_below(state, prefix))
              .empty()) {
        return c10::str(". They fit with the prefix \"", name.substr(0, end), '"');
      }
    }
  }
  return "";
}

void load_below(const std::string& owner, torch::nn::Module& module, const StateDict& state,
                const std::string& prefix) {
  const std::string spelled = nn::prefix_in(state, prefix);
  const StateDict given = names_below(state, spelled);
  nn::Gates gates;
  nn::NamedParts weights = nn::parts_named_as_in(given, module, spelled, gates);
  drop_absent_ties(owner, weights, given);
  const std::string faults = nn::faults_in(weights, given);
  TORCH_CHECK(faults.empty(), owner, ": cannot load the weights: ",
              given.empty() && !prefix.empty() ? "no name starts with " + prefix : faults,
              advice_on_prefix(module, state));
  nn::load_parts(owner, weights, given);
  gates.set();
}

}  // namespace

void load_module(torch::nn::Module& module, const StateDict& state, const std::string& prefix) {
  load_below("headwise", module, state, prefix);
}

void load_module(torch::nn::Module& module, const std::filesystem::path& path,
                 const std::string& prefix) {
  load_below(path.string(), module, load_tensors(path), prefix);
}

void save_module(const torch::nn::Module& module, const std::filesystem::path& path) {
  save_safetensors(path, nn::copies_of(nn::parts_of(module)));
}

}  // namespace headwise
