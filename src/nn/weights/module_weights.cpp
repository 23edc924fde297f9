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

bool covers(const std::vector<std::string>& list, const std::string& name) {
  return std::ranges::any_of(list, [&](const std::string& entry) {
    return name == entry || name.starts_with(entry.ends_with('.') ? entry : entry + '.');
  });
}

LeftOver load_below(const std::string& owner, torch::nn::Module& module,
                    const StateDict& checkpoint, const LoadOptions& options) {
  StateDict state;
  std::map<std::string, std::string> old_names;
  for (const auto& [old_name, tensor] : checkpoint) {
    const std::string name = options.rename ? options.rename(old_name) : old_name;
    const auto [first, is_new] = old_names.emplace(name, old_name);
    TORCH_CHECK(is_new, owner, ": both ", first->second, " and ", old_name, " are renamed to ",
                name);
    state[name] = tensor;
  }
  const std::string spelled = nn::prefix_in(state, options.prefix);
  StateDict given = names_below(state, spelled);
  TORCH_CHECK(!given.empty() || options.prefix.empty(), owner,
              ": cannot load the weights: no name starts with ", options.prefix,
              advice_on_prefix(module, state));
  nn::Gates gates;
  nn::NamedParts weights = nn::parts_named_as_in(given, module, spelled, gates);
  drop_absent_ties(owner, weights, given);

  LeftOver left;
  std::erase_if(weights, [&](const auto& entry) {
    const auto& [name, parts] = entry;
    const bool is_absent = !given.contains(name) || !given[name].defined() ||
                           (given[name].sizes() != at::IntArrayRef(nn::stacked_sizes(parts)) &&
                            covers(options.may_be_unused, old_names[name]));
    const std::string own = name.substr(spelled.size());
    const bool is_excused = is_absent && covers(options.may_be_missing, own);
    if (is_excused) {
      left.missing.push_back(own);
    }
    return is_excused;
  });
  std::erase_if(given, [&](const auto& entry) {
    const std::string& old_name = old_names[entry.first];
    const bool is_excused =
        !weights.contains(entry.first) && covers(options.may_be_unused, old_name);
    if (is_excused) {
      left.unused.push_back(old_name);
    }
    return is_excused;
  });
  const std::string faults = nn::faults_in(weights, given);
  TORCH_CHECK(faults.empty(), owner, ": cannot load the weights: ", faults,
              advice_on_prefix(module, state));
  nn::load_parts(owner, weights, given);
  gates.set();
  return left;
}

}  // namespace

void load_module(torch::nn::Module& module, const StateDict& state, const std::string& prefix) {
  load_below("headwise", module, state, {.prefix = prefix});
}

void load_module(torch::nn::Module& module, const std::filesystem::path& path,
                 const std::string& prefix) {
  load_module(module, path, LoadOptions{.prefix = prefix});
}

LeftOver load_module(torch::nn::Module& module, const StateDict& state,
                     const LoadOptions& options) {
  return load_below("headwise", module, state, options);
}

LeftOver load_module(torch::nn::Module& module, const std::filesystem::path& path,
                     const LoadOptions& options) {
  return load_below(path.string(), module, load_tensors(path), options);
}

void save_module(const torch::nn::Module& module, const std::filesystem::path& path) {
  save_safetensors(path, nn::copies_of(nn::parts_of(module)));
}

}  // namespace headwise
