// `headwise::attention`, which the whole package calls. On ordinary tensors it is the C++ function
// itself. A transform cannot see into a kernel, so under one it becomes the pass operators.
#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/randint.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "nn/query_key.h"
#include "ops/attention/lse.h"
#include "ops/attention/portable.h"
#include "ops/autocast.h"
#include "pass_operators.h"

namespace headwise::python {
namespace {

bool is_transformed(const CallTensors& call) {
  // Under vmap, dropout may have to differ between samples that are all one ordinary tensor.
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode) ||
         std::ranges::any_of(ops::kCallTensors, [&](auto member) {
           const Tensor& x = call.*member;
           return x.defined() && at::isTensorSubclassLike(x);
         });
}

/// Drawn in a way that heeds vmap's `randomness`. It is the number that `random_` gives the C++
/// function, except for a compiler, whose own generator overflows on so wide a range.
at::Tensor draw_seed(const at::Tensor& q) {
  const bool compiling =
      c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE).has_value();
  return at::randint(compiling ? 0 : INT64_MIN, INT64_MAX, {}, q.options().dtype(at::kLong)) &
         INT64_MAX;
}

/// `rotary` and `qk_norm` are a module's steps. `build` only enters the key of torch.compile's
/// cache on disk, which outlives an upgrade.
constexpr const char* kRest =
    ", str? rotary=None, float rotary_base=10000., bool qk_norm=False, str build='') -> Tensor";
using Attention = Operator<Tensor, std::optional<std::string_view>, double, bool, std::string_view>;

/// Checked and after a module's steps, with sizes that may be symbols.
CallTensors traced(const CallTensors& x, const Scalars& scalars, bool qk_norm,
                   const std::optional<RotaryOptions>& rotary) {
  const CallTensors call = ops::checked_tensors(x.v.defined() ? "attention" : "attention_weights",
                                                ops::autocast_input(x.q), ops::autocast_input(x.k),
                                                ops::autocast_input(x.v), tensor_options(x));
  return nn::normed_and_rotated_for_tracing(call, qk_norm, rotary, scalars.query_offset);
}

Tensor attend(const CallTensors& x, const Scalars& scalars, std::optional<std::string_view> pairing,
              double rotary_base, bool qk_norm, std::string_view /*build*/) {
  const auto [q, k, v] = std::tie(x.q, x.k, x.v);
  const std::optional<RotaryOptions> rotary = parse_rotary(pairing, rotary_base);
  if (!is_transformed(x)) {
    const AttentionOptions options = scalars.added_to(tensor_options(x));
    const auto [queries, keys] = nn::normed_and_rotated(q, k, qk_norm, rotary, options);
    return v.defined() ? ops::attend(queries, keys, v, options, scalars.with_lse)
                       : attention_weights(queries, keys, options);
  }

  CallTensors call = traced(x, scalars, qk_norm, rotary);
  if (scalars.dropout > 0) {
    call.seed = draw_seed(q);
  }
  return ops::shaped_like(q, attention_as_operators(call, scalars));
}

/// What `torch.export` decomposes `attention` into.
Tensor attend_portably(const CallTensors& given, const Scalars& scalars,
                       std::optional<std::string_view> pairing, double rotary_base, bool qk_norm,
                       std::string_view /*build*/) {
  const CallTensors x = traced(given, scalars, qk_norm, parse_rotary(pairing, rotary_base));
  Scalars unplaced = scalars;
  unplaced.query_offset.reset();
  const ops::Call call =
      ops::checked_unplaced_call("attention", x.q, x.k, x.v, unplaced.added_to(tensor_options(x)));
  const c10::SymInt offset = scalars.query_offset.value_or(x.k.sym_size(2) - x.q.sym_size(2));
  return ops::shaped_like(given.q, ops::portable_attention(scalars.with_result(call), offset));
}

}  // namespace

TORCH_LIBRARY(headwise, library) {
  library.set_python_module("headwise._operators");
  define_composite(library, c10::str("attention(", kCallSchema, kRest),
                   &Attention::kernel<&attend>);
  define_composite(library, c10::str("_portable_attention(", kCallSchema, kRest),
                   &Attention::kernel<&attend_portably>);
}

}  // namespace headwise::python
