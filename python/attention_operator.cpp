// `headwise::attention`, which the whole package calls. On ordinary tensors it is the C++ function
// itself. A transform cannot see into a kernel, so under one it becomes the pass operators.
#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/randint.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "cache.h"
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

/// What a module does between its projections and the scores.
struct Steps {
  bool qk_norm;
  std::optional<RotaryOptions> rotary;
  Tensor positions;
};

constexpr const char* kSteps =
    ", str? rotary=None, float rotary_base=10000., int? rotary_width=None, "
    "float[]? rotary_frequencies=None, bool qk_norm=False, Tensor? positions=None";

/// An operator that takes a call, those steps, and one argument more.
template <class Last, Tensor (*kBody)(const CallTensors&, const Scalars&, const Steps&, Last)>
struct WithSteps {
  using Frequencies = std::optional<c10::ArrayRef<double>>;
  using Unpacked = Operator<Tensor, std::optional<std::string_view>, double,
                            std::optional<std::int64_t>, Frequencies, bool, Maybe, Last>;

  static Tensor gathered(const CallTensors& x, const Scalars& scalars,
                         std::optional<std::string_view> pairing, double base,
                         std::optional<std::int64_t> width, Frequencies frequencies, bool qk_norm,
                         Maybe positions, Last last) {
    return kBody(
        x, scalars,
        {qk_norm, parse_rotary(pairing, base, width, frequencies), or_undefined(positions)}, last);
  }
  static constexpr auto kKernel = &Unpacked::template kernel<&gathered>;
};

/// Checked and after a module's steps, with sizes that may be symbols.
CallTensors traced(const CallTensors& x, const Scalars& scalars, const Steps& steps) {
  const CallTensors call = ops::checked_tensors(x.v.defined() ? "attention" : "attention_weights",
                                                ops::autocast_input(x.q), ops::autocast_input(x.k),
                                                ops::autocast_input(x.v), tensor_options(x));
  return nn::normed_and_rotated_for_tracing(call, steps.qk_norm, steps.rotary, scalars.query_offset,
                                            steps.positions);
}

/// `build` only enters the key of torch.compile's cache on disk, which outlives an upgrade.
Tensor attend(const CallTensors& x, const Scalars& scalars, const Steps& steps,
              std::string_view /*build*/) {
  const auto [q, k, v] = std::tie(x.q, x.k, x.v);
  if (!is_transformed(x)) {
    AttentionOptions options = scalars.added_to(tensor_options(x)).positions(steps.positions);
    const auto [queries, keys] = nn::normed_and_rotated(q, k, steps.qk_norm, steps.rotary, options);
    return v.defined() ? ops::attend(queries, keys, v, options, scalars.with_lse)
                       : attention_weights(queries, keys, options);
  }

  CallTensors call = traced(x, scalars, steps);
  if (scalars.dropout > 0) {
    call.seed = draw_seed(q);
  }
  return ops::shaped_like(q, attention_as_operators(call, scalars));
}

using CachePointer = const std::optional<c10::intrusive_ptr<Cache>>&;

Tensor attend_through(const CallTensors& x, const Scalars& scalars, const Steps& steps,
                      CachePointer given) {
  TORCH_CHECK(given, "headwise: there must be a cache");
  const c10::intrusive_ptr<Cache>& cache = *given;
  TORCH_CHECK(x.q.size(0) == cache->tokens.options().batch(),
              "headwise: the cache holds a batch of ", cache->tokens.options().batch(),
              ", but there are ", x.q.size(0), " sequences");
  AttentionOptions options = scalars.added_to(tensor_options(x)).positions(steps.positions);
  const auto [q, k] =
      nn::normed_and_rotated(x.q, x.k, steps.qk_norm, steps.rotary, options, &cache->tokens);
  return cache->tokens.attend(q, k, x.v, options);
}

/// What `torch.export` decomposes `attention` into.
Tensor attend_portably(const CallTensors& given, const Scalars& scalars, const Steps& steps,
                       std::string_view /*build*/) {
  const CallTensors x = traced(given, scalars, steps);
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
  const std::string arguments = c10::str("(", kCallSchema, kSteps);
  const std::string with_build = arguments + ", str build='') -> Tensor";
  define_composite(library, "attention" + with_build, WithSteps<std::string_view, attend>::kKernel);
  define_composite(library, "_portable_attention" + with_build,
                   WithSteps<std::string_view, attend_portably>::kKernel);
  Cache::define_in(library);
  library.def(c10::str("_attend_through", arguments,
                       ", __torch__.torch.classes.headwise.Cache? cache=None) -> Tensor")
                  .c_str(),
              WithSteps<CachePointer, attend_through>::kKernel);
}

}  // namespace headwise::python
