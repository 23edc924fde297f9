// The operators behind the Python package.
//
// `attention` is the C++ function itself, with its own autograd. A tracer such as torch.compile
// cannot see into a kernel, so under one it becomes two opaque operators instead, whose shapes
// and autograd python/headwise/_operators.py supplies.
#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "headwise/ops/attention.h"
#include "nn/query_key.h"
#include "ops/autocast.h"

namespace headwise::python {
namespace {

using torch::jit::Stack;

/// Without `v`, the result is the attention weights. The last three are the module's steps.
constexpr const char* kArguments =
    "Tensor q, Tensor k, Tensor? v=None, Tensor? bias=None, Tensor? sinks=None, "
    "Tensor? mask=None, Tensor? key_mask=None, Tensor? segments=None, Tensor? alibi=None, "
    "float? scale=None, bool causal=False, SymInt? query_offset=None, SymInt? window=None, "
    "float? softcap=None, float dropout=0., str backend='auto', "
    "str? rotary=None, float rotary_base=10000., bool qk_norm=False";

/// Their places, and those of the opaque operators' further arguments.
enum Argument : std::uint8_t {
  Q,
  K,
  V,
  Bias,
  Sinks,
  Mask,
  KeyMask,
  Segments,
  Alibi,
  Scale,
  Causal,
  QueryOffset,
  Window,
  Softcap,
  Dropout,
  BackendName,
  Rotary,
  RotaryBase,
  QkNorm,
  Seed,
  GradOut,
  Wanted,
};

Stack take_arguments(const c10::OperatorHandle& op, Stack& stack) {
  return torch::jit::pop(stack, op.schema().arguments().size());
}

at::Tensor compute(const Stack& arguments) {
  const auto tensor = [&](Argument i) {
    return arguments[i].isNone() ? at::Tensor() : arguments[i].toTensor();
  };
  const auto options = AttentionOptions()
                           .bias(tensor(Bias))
                           .sinks(tensor(Sinks))
                           .mask(tensor(Mask))
                           .key_mask(tensor(KeyMask))
                           .segments(tensor(Segments))
                           .alibi(tensor(Alibi))
                           .scale(arguments[Scale].toOptional<double>())
                           .causal(arguments[Causal].toBool())
                           .query_offset(arguments[QueryOffset].toOptional<std::int64_t>())
                           .window(arguments[Window].toOptional<std::int64_t>())
                           .softcap(arguments[Softcap].toOptional<double>())
                           .dropout(arguments[Dropout].toDouble())
                           .backend(parse_backend(arguments[BackendName].toStringRef()));
  std::optional<RotaryOptions> rotary;
  if (!arguments[Rotary].isNone()) {
    const std::string& pairing = arguments[Rotary].toStringRef();
    TORCH_CHECK(pairing == "adjacent" || pairing == "split-halves",
                "headwise: rotary must be adjacent or split-halves, but is ", pairing);
    rotary =
        RotaryOptions()
            .pairing(pairing == "adjacent" ? RotaryPairing::Adjacent : RotaryPairing::SplitHalves)
            .base(arguments[RotaryBase].toDouble());
  }
  const auto [q, k] =
      nn::normed_and_rotated(tensor(Q), tensor(K), arguments[QkNorm].toBool(), rotary, options);
  return arguments[V].isNone() ? attention_weights(q, k, options)
                               : attention(q, k, tensor(V), options);
}

/// `compute`, with dropout that follows the seed argument and leaves the generator as it was.
at::Tensor compute_repeatably(const Stack& arguments) {
  const at::Device device = arguments[Q].toTensor().device();
  const ops::AutocastScope types_are_settled(device.type(), std::nullopt);
  if (arguments[Seed].isNone()) {
    return compute(arguments);
  }
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const at::Tensor state = generator.get_state();
  generator.set_current_seed(arguments[Seed].toTensor().item<std::int64_t>());
  at::Tensor result = compute(arguments);
  generator.set_state(state);
  return result;
}

void attention_operator(const c10::OperatorHandle& op, Stack* stack) {
  Stack arguments = take_arguments(op, *stack);
  const bool traced = std::ranges::any_of(arguments, [](const c10::IValue& x) {
    return x.isTensor() && at::isTensorSubclassLike(x.toTensor());
  });
  if (!traced) {
    stack->emplace_back(compute(arguments));
    return;
  }
  for (const Argument i : {Q, K, V}) {
    arguments[i] =
        arguments[i].isNone() ? arguments[i] : ops::autocast_input(arguments[i].toTensor());
  }
  arguments.emplace_back();
  if (arguments[Dropout].toDouble() > 0) {
    arguments[Seed] =
        at::randint(INT32_MAX, {}, arguments[Q].toTensor().options().dtype(at::kLong));
  }
  c10::Dispatcher::singleton().findSchemaOrThrow("headwise::_forward", "").callBoxed(&arguments);
  stack->push_back(arguments.back());
}

void forward_operator(const c10::OperatorHandle& op, Stack* stack) {
  const at::NoGradGuard no_grad;
  stack->emplace_back(compute_repeatably(take_arguments(op, *stack)).contiguous());
}

/// Computes the forward pass again, so that this serves every backend and option.
void backward_operator(const c10::OperatorHandle& op, Stack* stack) {
  Stack arguments = take_arguments(op, *stack);
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  const c10::impl::ForceDispatchKeyGuard with_autograd(keys);
  const at::AutoGradMode grad_mode(true);

  std::vector<at::Tensor> inputs;
  for (const std::int64_t i : arguments[Wanted].toIntVector()) {
    inputs.push_back(arguments.at(i).toTensor().detach().requires_grad_());
    arguments[i] = inputs.back();
  }
  std::vector<at::Tensor> grads = torch::autograd::grad({compute_repeatably(arguments)}, inputs,
                                                        {arguments[GradOut].toTensor()});
  for (at::Tensor& grad : grads) {
    grad = grad.clone(at::MemoryFormat::Contiguous);  // an operator's results may share no memory
  }
  stack->emplace_back(grads);
}

}  // namespace

TORCH_LIBRARY(headwise, library) {
  using torch::CppFunction;
  library.set_python_module("headwise._operators");
  const auto define = [&](const char* name, const char* rest) {
    library.def(c10::str(name, "(", kArguments, rest).c_str());
  };
  define("attention", ") -> Tensor");
  define("_forward", ", Tensor? seed=None) -> Tensor");
  define("_backward", ", Tensor? seed=None, Tensor? grad_out=None, int[] wanted=[]) -> Tensor[]");

  using Key = c10::DispatchKey;
  library.impl("attention", Key::CompositeImplicitAutograd,
               CppFunction::makeFromBoxedFunction<attention_operator>());
  library.impl("_forward", Key::CompositeExplicitAutograd,
               CppFunction::makeFromBoxedFunction<forward_operator>());
  library.impl("_backward", Key::CompositeExplicitAutograd,
               CppFunction::makeFromBoxedFunction<backward_operator>());
  library.impl("_backward", Key::Autograd, torch::autograd::autogradNotImplementedFallback());
}

}  // namespace headwise::python
