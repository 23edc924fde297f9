// Weights by name, as views of the parameters that hold them. Reading, setting, saving and loading
// all go through these views, so nothing is copied to learn a shape.
#pragma once

#include <torch/nn/module.h>

#include "headwise/nn/multi_head_base.h"

namespace headwise::nn {

/// Tensors of one shape which, stacked along dimension 0, are one matrix or vector.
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

/// Every parameter under its own name, but in the `Separate` layout for a multi-head module.
NamedParts parts_of(const torch::nn::Module& module, const std::string& prefix = "");

at::DimVector stacked_sizes(const Parts& parts);
StateDict copies_of(const NamedParts& weights);

/// Copies `given` into the weights. Throws first, naming each tensor that is missing, extra,
/// misshapen or not floating-point.
void load_parts(const std::string& owner, const NamedParts& weights, const StateDict& given);

}  // namespace headwise::nn
