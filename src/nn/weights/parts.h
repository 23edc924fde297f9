// Weights by name, as views of the parameters that hold them. Reading, setting, saving and loading
// all go through these views, so nothing is copied to learn a shape.
#pragma once

#include <torch/nn/module.h>

#include "headwise/nn/multi_head_base.h"

namespace headwise::nn {

/// Tensors which, stacked along dimension 0, are one matrix or vector.
using Parts = std::vector<at::Tensor>;
using NamedParts = std::map<std::string, Parts>;

/// Opens `Projections::stored` to this layer.
struct Storage : Projections {
  static Stored of(const Projections& module, Projection projection) {
    return (module.*&Storage::stored)(projection);
  }
};

enum class Term : std::uint8_t { Weight, Bias };

/// A projection's weight or bias, or one head's share of it. Throws if there is none.
Parts parts_of(const Projections& module, Projection projection, Term term,
               std::optional<std::int64_t> head = {});

/// Throws if `layout` cannot hold the module's sizes.
NamedParts parts_of(const MultiHeadAttentionBase& module, WeightLayout layout);

/// Sets the gains of all queries and keys in `module` to 1.
void reset_gains(const torch::nn::Module& module);

constexpr const char* kGateName = "head_gate";

/// Head gates on their way in, which their modules get only once all else has loaded.
class Gates {
 public:
  /// The tensor to load the gate into: the module's own only if that is being trained.
  at::Tensor place_for(const MultiHeadAttentionBase& module);
  /// Only for modules that the caller may change.
  void set() const;

 private:
  std::vector<std::pair<const MultiHeadAttentionBase*, at::Tensor>> places_;
};

/// The layout that most of the names below `prefix` belong to.
WeightLayout likeliest_layout(const StateDict& state, const std::string& prefix = "");

/// Every parameter, buffer and head gate under its own name, with multi-head modules in the
/// `Separate` layout.
NamedParts parts_of(const torch::nn::Module& module);

/// Whether any name starts with `prefix`.
bool has_names_below(const StateDict& given, const std::string& prefix);

/// `prefix` as `given` spells it, with a final dot and with any wrappers' names in between.
std::string prefix_in(const StateDict& given, const std::string& prefix);

/// Every parameter and buffer of `module`, under the name that `given` has or lacks for it.
NamedParts parts_named_as_in(const StateDict& given, const torch::nn::Module& module,
                             const std::string& outer_prefix, Gates& gates);

std::vector<std::int64_t> stacked_sizes(const Parts& parts);
StateDict copies_of(const NamedParts& weights);

inline bool holds_data(const at::Tensor& x) {
  return x.defined() && !x.is_meta() && x.layout() == at::kStrided;
}

/// Names the first few tensors of `given` that are misshapen, missing or extra. Empty if none is.
std::string faults_in(const NamedParts& weights, const StateDict& given);

/// Copies `given` into the weights, or throws those faults and changes nothing.
void load_parts(const std::string& owner, const NamedParts& weights, const StateDict& given);

}  // namespace headwise::nn
