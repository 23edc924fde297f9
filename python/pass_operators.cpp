// Each pass of attention is an opaque operator with three kernels: one computes it, one gives the
// shapes of its results, and one differentiates it. headwise/_batching.py adds the rule for vmap.
#include "pass_operators.h"

#include <regex>

#include "ops/attention/compiled_passes.h"
#include "ops/attention/passes.h"
#include "ops/autocast.h"

namespace headwise::python {
namespace {

using ops::Call;
using ops::Tensors;
using ops::Trainables;
using ops::Wanted;

Call settled(const CallTensors& x, const Scalars& scalars) {
  Call call = ops::checked_call("attention", x.q, x.k, x.v, scalars.added_to(tensor_options(x)));
  TORCH_CHECK(call.dropout == 0 || x.seed.defined(), "headwise::attention: dropout needs a seed");
  call.seed = x.seed;
  return scalars.with_result(call);
}

ops::Passes operator_passes(const Scalars& scalars);

/// The autocast of the caller has already chosen the types.
ops::AutocastScope without_autocast(const CallTensors& x) {
  return {x.q.device().type(), std::nullopt};
}

struct Forward : Operator<std::tuple<Tensor, Tensor>> {
  using Results = std::tuple<Tensor, Tensor>;
  static constexpr const char* kName = "headwise::_attention_forward";
  static constexpr const char* kRest = ") -> (Tensor out, Tensor normalizers)";

  static Results as_pair(const Tensors& results) { return {results[0], results[1]}; }

  static Results compute(const CallTensors& x, const Scalars& s) {
    const auto scope = without_autocast(x);
    return as_pair(ops::compiled_forward(settled(x, s), parse_backend(s.backend)));
  }
  static Results shapes(const CallTensors& x, const Scalars& s) {
    return as_pair(ops::empty_forward_results(s.with_result({{}, x})));
  }
  static Results record(const CallTensors& x, const Scalars& s) {
    return as_pair(ops::recorded_forward(operator_passes(s), {{}, x}));
  }
};

/// Gives only the gradients that are wanted, in the order of `Trainable`.
struct Backward : Operator<Tensors, const Tensor&, const Tensor&, const Tensor&, Wanted> {
  static constexpr const char* kName = "headwise::_attention_backward";
  static constexpr const char* kRest =
      ", Tensor out, Tensor normalizers, Tensor grad_out, bool[6] wanted) -> Tensor[]";

  static Tensors without_gaps(const Trainables& gradients) {
    Tensors given;
    std::ranges::copy_if(gradients, std::back_inserter(given), &Tensor::defined);
    return given;
  }

  static Tensors compute(const CallTensors& x, const Scalars& s, const Tensor& out,
                         const Tensor& normalizers, const Tensor& grad_out, Wanted wanted) {
    const auto scope = without_autocast(x);
    return without_gaps(ops::compiled_backward(settled(x, s), parse_backend(s.backend),
                                               {out, normalizers}, grad_out, wanted));
  }
  static Tensors shapes(const CallTensors& x, const Scalars& /*s*/, const Tensor& /*out*/,
                        const Tensor& /*normalizers*/, const Tensor& /*grad_out*/, Wanted wanted) {
    return without_gaps(ops::empty_backward_results(x, wanted));
  }
  static Tensors record(const CallTensors& x, const Scalars& s, const Tensor& out,
                        const Tensor& normalizers, const Tensor& grad_out, Wanted wanted) {
    return without_gaps(
        ops::recorded_backward(operator_passes(s), {{}, x}, {out, normalizers}, grad_out, wanted));
  }
};

struct Tangent : Operator<Tensor, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe> {
  static constexpr const char* kName = "headwise::_attention_tangent";
  static constexpr const char* kRest =
      ", Tensor? q_dot, Tensor? k_dot, Tensor? v_dot, Tensor? bias_dot, Tensor? sinks_dot, "
      "Tensor? relative_bias_dot) -> Tensor";

  template <class... Tangents>
  static Tensor compute(const CallTensors& x, const Scalars& s, Tangents... tangents) {
    return ops::compiled_tangent(settled(x, s), {or_undefined(tangents)...});
  }
  template <class... Tangents>
  static Tensor shapes(const CallTensors& x, const Scalars& s, Tangents... /*tangents*/) {
    return ops::empty_forward_results(s.with_result({{}, x}))[0];
  }
  template <class... Tangents>
  static Tensor record(const CallTensors& x, const Scalars& s, Tangents... tangents) {
    return ops::recorded_tangent(operator_passes(s), {{}, x}, {or_undefined(tangents)...});
  }
};

ops::Passes operator_passes(const Scalars& s) {
  const auto forward = [s](const Call& call) {
    const auto [out, normalizers] = Forward::call(Forward::kName, call, s);
    return Tensors{out, normalizers};
  };
  const auto backward = [s](const Call& call, const Tensors& results, const Tensor& grad_out,
                            const Wanted& wanted) {
    const Tensors found =
        Backward::call(Backward::kName, call, s, results[0], results[1], grad_out, wanted);
    return ops::spread(found, wanted);
  };
  const auto tangent = [s](const Call& call, const Trainables& dot) {
    return Tangent::call(Tangent::kName, call, s, or_none(dot[0]), or_none(dot[1]), or_none(dot[2]),
                         or_none(dot[3]), or_none(dot[4]), or_none(dot[5]));
  };
  return {forward, backward, tangent, [s](const CallTensors& x) { return settled(x, s); }};
}

template <class Pass>
void define(torch::Library& library) {
  using Key = c10::DispatchKey;
  const std::string required = std::regex_replace(kCallSchema, std::regex("=[^,]*"), "");
  library.def(c10::str(Pass::kName, "(", required, Pass::kRest).c_str(),
              {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides});
  library.impl(Pass::kName, Key::CompositeExplicitAutograd, &Pass::template kernel<&Pass::compute>);
  library.impl(Pass::kName, Key::Meta, &Pass::template kernel<&Pass::shapes>);
  library.impl(Pass::kName, Key::Autograd, &Pass::template kernel<&Pass::record>);
}

std::optional<std::int64_t> fixed(const std::optional<c10::SymInt>& number) {
  return number ? std::optional(ops::fixed(*number)) : std::nullopt;
}

}  // namespace

AttentionOptions Scalars::added_to(AttentionOptions tensors) const {
  return std::move(tensors.scale(scale)
                       .causal(causal)
                       .query_offset(fixed(query_offset))
                       .window(fixed(window))
                       .softcap(softcap)
                       .dropout(dropout)
                       .backend(parse_backend(backend)));
}

Call Scalars::with_result(Call call) const {
  if (with_lse) {
    call.features.add(ops::Feature::Lse);
  }
  return call;
}

Tensor attention_as_operators(const CallTensors& tensors, const Scalars& scalars) {
  return std::get<0>(Forward::call(Forward::kName, tensors, scalars));
}

TORCH_LIBRARY_FRAGMENT(headwise, library) {
  define<Forward>(library);
  define<Backward>(library);
  define<Tangent>(library);
}

}  // namespace headwise::python
