// The state dicts of a multi-head module. Each layout is one table, used to save and to load.
#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>

#include "headwise/nn/multi_head_base.h"
#include "nn/module_options.h"
#include "nn/weights/state.h"

namespace headwise {
namespace {

/// One tensor of a state dict: the weights or biases of some projections, stacked.
struct Entry {
  std::string name;
  bool is_bias;
  std::vector<Projection> projections;
  std::optional<std::int64_t> head;
};

const std::vector<Projection> kInputProjections{Projection::Query, Projection::Key,
                                                Projection::Value};

std::string letter_of(Projection projection) { return {"qkvo"[static_cast<int>(projection)]}; }

std::vector<Entry> entries_of(WeightLayout layout, const MultiHeadAttentionOptions& options) {
  std::vector<Entry> entries;
  const auto add_linear = [&](const std::string& prefix, const std::vector<Projection>& projections,
                              std::optional<std::int64_t> head = {}) {
    entries.push_back({prefix + "weight", false, projections, head});
    entries.push_back({prefix + "bias", true, projections, head});
  };
  switch (layout) {
    case WeightLayout::Separate:
      for (const Projection projection : kInputProjections) {
        add_linear("W_" + letter_of(projection) + ".", {projection});
      }
      add_linear("W_o.", {Projection::Output});
      break;
    case WeightLayout::PerHead:
      for (std::int64_t head = 0; head < options.num_heads(); ++head) {
        for (const Projection projection : kInputProjections) {
          add_linear(c10::str("heads.", head, ".linear_", letter_of(projection), "."), {projection},
                     head);
        }
      }
      add_linear("linear_o.", {Projection::Output});
      break;
    case WeightLayout::PyTorch:
      if (options.kdim() == options.d_model() && options.vdim() == options.d_model()) {
        add_linear("in_proj_", kInputProjections);
      } else {
        for (const Projection projection : kInputProjections) {
          entries.push_back({letter_of(projection) + "_proj_weight", false, {projection}, {}});
        }
        entries.push_back({"in_proj_bias", true, kInputProjections, {}});
      }
      add_linear("out_proj.", {Projection::Output});
      break;
  }
  std::erase_if(entries, [&](const Entry& entry) { return entry.is_bias && !options.bias(); });
  return entries;
}

void check_layout_fits(WeightLayout layout, const MultiHeadAttentionOptions& options) {
  const std::int64_t heads = options.num_heads();
  TORCH_CHECK(layout == WeightLayout::Separate || options.num_kv_heads() == heads,
              "headwise: only the Separate layout (W_q.weight, ...) holds grouped heads, but this "
              "module has ",
              heads, " query heads over ", nn::filled(options.num_kv_heads()));
  const std::int64_t d_k = nn::filled(options.d_k());
  const std::int64_t d_v = nn::filled(options.d_v());
  TORCH_CHECK(layout != WeightLayout::PyTorch || (d_k == d_v && d_k * heads == options.d_model()),
              "headwise: nn.MultiheadAttention's layout needs d_k = d_v = d_model / num_heads, but "
              "d_k is ",
              d_k, ", d_v ", d_v, ", d_model ", options.d_model(), " and num_heads ", heads);
}

/// The layout that shares the most names with `state`.
WeightLayout likeliest_layout(const StateDict& state, const MultiHeadAttentionOptions& options) {
  const auto matches = [&](WeightLayout layout) {
    const std::vector<Entry> entries = entries_of(layout, options);
    return std::count_if(entries.begin(), entries.end(),
                         [&](const Entry& entry) { return state.contains(entry.name); });
  };
  return std::max({WeightLayout::Separate, WeightLayout::PerHead, WeightLayout::PyTorch},
                  [&](WeightLayout a, WeightLayout b) { return matches(a) < matches(b); });
}

void load_entry(Projections& module, const Entry& entry, const at::Tensor& tensor) {
  const auto parts = tensor.chunk(std::ssize(entry.projections));
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Projection projection = entry.projections[i];
    if (entry.is_bias) {
      entry.head ? module.set_bias(projection, *entry.head, parts[i])
                 : module.set_bias(projection, parts[i]);
    } else {
      entry.head ? module.set_weight(projection, *entry.head, parts[i])
                 : module.set_weight(projection, parts[i]);
    }
  }
}

}  // namespace

StateDict MultiHeadAttentionBase::state_dict(WeightLayout layout) const {
  check_layout_fits(layout, options);
  StateDict state;
  for (const Entry& entry : entries_of(layout, options)) {
    std::vector<at::Tensor> parts;
    parts.reserve(entry.projections.size());
    for (const Projection projection : entry.projections) {
      parts.push_back(entry.is_bias ? bias(projection, entry.head)
                                    : weight(projection, entry.head));
    }
    state.emplace(entry.name, at::cat(parts));
  }
  return state;
}

void MultiHeadAttentionBase::load_state_dict(const StateDict& state) {
  const WeightLayout layout = likeliest_layout(state, options);
  nn::check_state("headwise", state_dict(layout), state);
  for (const Entry& entry : entries_of(layout, options)) {
    load_entry(*this, entry, state.at(entry.name));
  }
}

}  // namespace headwise
