// The rules of the C++ modules, as operators for the Python modules to call.
#include <ATen/ops/empty.h>

#include "headwise/nn/multi_head_base.h"
#include "nn/inputs.h"
#include "nn/module_options.h"
#include "operators.h"

namespace headwise::python {
namespace {

/// d_model, num_heads, num_kv_heads, d_k, d_v, kdim and vdim.
using Sizes = c10::List<std::optional<std::int64_t>>;
using Dictionary = c10::Dict<std::string, at::Tensor>;

MultiHeadAttentionOptions options_of(const Sizes& sizes) {
  return MultiHeadAttentionOptions(nn::filled(sizes.get(0)), nn::filled(sizes.get(1)))
      .num_kv_heads(sizes.get(2))
      .d_k(sizes.get(3))
      .d_v(sizes.get(4))
      .kdim(sizes.get(5))
      .vdim(sizes.get(6));
}

/// A multi-head module's options and weights, with no layers and so no random draw.
class BareWeights : public MultiHeadAttentionBase {
 public:
  explicit BareWeights(const MultiHeadAttentionOptions& module_options)
      : MultiHeadAttentionBase(module_options) {}

  void allocate(const at::TensorOptions& like) {
    const auto add = [&](std::int64_t heads, std::int64_t out, std::int64_t in, bool bias) {
      projections_.push_back({.weights = {at::empty({out, in}, like)}, .heads = heads});
      if (bias) {
        projections_.back().biases = {at::empty({out}, like)};
      }
    };
    const std::int64_t heads = options.num_heads();
    const std::int64_t kv_heads = nn::filled(options.num_kv_heads());
    const std::int64_t d_k = nn::filled(options.d_k());
    const std::int64_t d_v = nn::filled(options.d_v());
    add(heads, heads * d_k, options.d_model(), options.bias());
    add(kv_heads, kv_heads * d_k, nn::filled(options.kdim()), options.bias());
    add(kv_heads, kv_heads * d_v, nn::filled(options.vdim()), options.bias());
    add(heads, options.d_model(), heads * d_v, nn::has_output_bias(options));
  }

 protected:
  Stored stored(Projection projection) const override {
    return projections_.at(static_cast<std::size_t>(projection));
  }

 private:
  std::vector<Stored> projections_;
};

/// The sizes with their defaults filled in. Throws as a module's constructor does.
std::vector<std::int64_t> completed_sizes(const Sizes& sizes, double dropout,
                                          std::optional<std::string_view> pairing, double base,
                                          std::optional<std::int64_t> width,
                                          std::optional<c10::ArrayRef<double>> frequencies) {
  const MultiHeadAttentionOptions all =
      BareWeights(options_of(sizes).dropout(dropout).rotary(
                      parse_rotary(pairing, base, width, frequencies)))
          .options;
  return {all.d_model(),         all.num_heads(),       nn::filled(all.num_kv_heads()),
          nn::filled(all.d_k()), nn::filled(all.d_v()), nn::filled(all.kdim()),
          nn::filled(all.vdim())};
}

/// A state dict of any layout in the `PerHead` or the `Separate` one, in its own widest type.
Dictionary in_layout(const Dictionary& state, const Sizes& sizes, bool bias, bool output_bias,
                     bool per_head) {
  StateDict given;
  at::TensorOptions like = state.begin()->value().options();
  for (const auto& entry : state) {
    given[entry.key()] = entry.value();
    like = like.dtype(at::promote_types(like.dtype().toScalarType(), entry.value().scalar_type()));
  }
  BareWeights weights(options_of(sizes).bias(bias).output_bias(output_bias));
  weights.allocate(like);
  weights.load_state_dict(given);
  Dictionary converted;
  for (const auto& [name, tensor] :
       weights.state_dict(per_head ? WeightLayout::PerHead : WeightLayout::Separate)) {
    converted.insert(name, tensor);
  }
  return converted;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(headwise, library) {
  library.def(
      "_completed_sizes(int?[] sizes, float dropout, str? rotary, float base, int? width, "
      "float[]? frequencies) -> int[]",
      &completed_sizes);
  library.def(
      "_in_layout(Dict(str, Tensor) state, int?[] sizes, bool bias, bool output_bias, bool "
      "per_head) "
      "-> Dict(str, Tensor)",
      &in_layout);
  define_composite(library, "_with_finite_padding(Tensor input, Tensor key_mask) -> Tensor",
                   &nn::with_finite_padding);
  define_composite(library, "_for_all_heads(str name, Tensor option, bool batched) -> Tensor",
                   &nn::for_all_heads);
  define_composite(library, "_for_one_head(str name, Tensor option, int head, int heads) -> Tensor",
                   &nn::for_one_head);
}

}  // namespace headwise::python
