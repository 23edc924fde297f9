#include "ops/attention/passes.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

#include "ops/attention/derivatives.h"
#include "ops/attention/expanded.h"
#include "ops/autocast.h"

namespace headwise::ops {
namespace {

Tensors joined(at::TensorList first, at::TensorList second) {
  Tensors all(first.size() + second.size());
  std::ranges::copy(second, std::ranges::copy(first, all.begin()).out);
  return all;
}

Trainables as_trainables(at::TensorList first_of_these) {
  Trainables trainables;
  std::copy_n(first_of_these.begin(), kTrainables, trainables.begin());
  return trainables;
}

Wanted wanted_from(const std::vector<bool>& needed, std::size_t first) {
  Wanted wanted{};
  std::copy_n(needed.begin() + static_cast<std::ptrdiff_t>(first), kTrainables, wanted.begin());
  return wanted;
}

Trainables only(const Wanted& wanted, Trainables tensors) {
  for (std::size_t i = 0; i < kTrainables; ++i) {
    tensors[i] = wanted[i] ? tensors[i] : at::Tensor();
  }
  return tensors;
}

/// A node whose inputs are the call's trainables and then `more_inputs`. It keeps the call and
/// `kept`, and gives them to `rule(call, kept, grads, needed)`.
template <class Rule>
Tensors attach(const char* name, const Call& call, at::TensorList more_inputs, Tensors outputs,
               Tensors kept, Rule rule) {
  const std::size_t count = kept.size();
  kept.reserve(count + kCallTensors.size());
  for (const auto member : kCallTensors) {
    kept.push_back(call.*member);
  }
  auto restoring = [count, rule = std::move(rule), settings = static_cast<const Settings&>(call)](
                       Tensors saved, const Tensors& grads, const std::vector<bool>& needed) {
    Call restored{settings};
    for (std::size_t i = 0; i < kCallTensors.size(); ++i) {
      restored.*kCallTensors[i] = std::move(saved[count + i]);
    }
    saved.resize(count);
    return rule(std::move(restored), std::move(saved), grads, needed);
  };
  return attach_node(name, joined(call.trainables(), more_inputs), std::move(outputs), kept,
                     std::move(restoring));
}

/// Runs a pass, unseen by autograd and by autocast.
template <class Pass>
auto unrecorded(const Passes& passes, const Call& call, const Pass& pass) {
  const AutocastScope types_are_settled(call.q.device().type(), std::nullopt);
  if (passes.are_operators()) {  // the modes stay on for the transforms around this one
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return pass();
  }
  const at::NoGradGuard no_gradients;
  const c10::AutoFwGradMode no_tangents(false);
  return pass();
}

/// Whether a derivative must come from the formula: a pass has no forward mode of its own, and
/// only an operator can take a batch from vmap, which has no memory to read.
bool needs_formula(const Passes& passes, const Tensors& inputs) {
  return std::ranges::any_of(inputs, [&](const at::Tensor& x) {
    return has_tangent(x) || (!passes.are_operators() && x.defined() && !x.has_storage());
  });
}

Call for_formula(const Passes& passes, const Call& call) {
  Call settled = passes.are_operators() ? passes.with_settings(call) : call;
  TORCH_CHECK(settled.dropout == 0 || settled.seed.defined(),
              "headwise::attention: the dropout of LibTorch's GPU kernels cannot be "
              "differentiated twice; use the reference backend");
  return settled;
}

// An operator is called from the top of the dispatcher, where every transform sees it.
Trainables backward_of(const Passes& passes, const Call& call, const Tensors& results,
                       const at::Tensor& grad_out, const Wanted& wanted) {
  return passes.are_operators() ? passes.backward(call, results, grad_out, wanted)
                                : recorded_backward(passes, call, results, grad_out, wanted);
}

at::Tensor tangent_of(const Passes& passes, const Call& call, const Trainables& tangents) {
  return passes.are_operators() ? passes.tangent(call, tangents)
                                : recorded_tangent(passes, call, tangents);
}

/// The output, with the backward pass attached. The node's last input is the source of an expanded
/// bias, which takes the gradient in the bias's place where it can.
at::Tensor with_backward(const Passes& passes, const Call& call, const Tensors& results) {
  const Shortcut shortcut = passes.broadcasts_bias ? shortcut_around(call.bias) : Shortcut();
  auto rule = [passes, is_closed = shortcut.is_closed](
                  Call call, Tensors kept, const Tensors& grads, const std::vector<bool>& needed) {
    const bool takes_shortcut = kept.back().defined() && !is_closed();
    call.bias = takes_shortcut ? kept.back() : call.bias;
    kept.pop_back();
    Tensors gradients =
        joined(backward_of(passes, call, kept, grads[0], wanted_from(needed, 0)), at::Tensor());
    if (takes_shortcut) {
      std::swap(gradients[kBias], gradients.back());
    }
    return gradients;
  };
  Tensors kept = joined(results, shortcut.source);
  kept[0] = results[0].detach();
  return attach("AttentionBackward", call, shortcut.source, {results[0]}, std::move(kept),
                std::move(rule))[0];
}

}  // namespace

Tensors recorded_forward(const Passes& passes, const Call& call) {
  // Here, and not with the other checks, since each of several nested transforms comes by.
  TORCH_CHECK(!has_tangent(call.alibi) && !records_gradients(call.alibi),
              "headwise::attention: alibi slopes are constants, but these are being "
              "differentiated; detach them, or train them through bias");
  Tensors results = unrecorded(passes, call, [&] { return passes.forward(call); });
  Trainables primals = call.trainables();
  if (records_gradients(primals)) {
    results[0] = with_backward(passes, call, results);
  }
  if (std::ranges::any_of(primals, has_tangent)) {
    Trainables tangents;
    for (std::size_t i = 0; i < kTrainables; ++i) {
      if (has_tangent(primals[i])) {
        tangents[i] = primals[i]._fw_grad(/*level=*/0);
        primals[i] = primals[i]._fw_primal(/*level=*/0);
      }
    }
    results[0]._set_fw_grad(tangent_of(passes, call.with(primals), tangents), /*level=*/0,
                            /*is_inplace_op=*/false);
  }
  return results;
}

Trainables recorded_backward(const Passes& passes, const Call& call, const Tensors& results,
                             const at::Tensor& grad_out, const Wanted& wanted) {
  const Tensors inputs = joined(call.trainables(), grad_out);
  if (needs_formula(passes, inputs)) {
    return reference_gradients(for_formula(passes, call), grad_out,
                               only(wanted, call.trainables()));
  }
  Trainables gradients =
      only(wanted, unrecorded(passes, call, [&] {
             // Autograd may pass zeros that have no memory.
             return passes.backward(
                 call, results, grad_out._is_zerotensor() ? grad_out.clone() : grad_out, wanted);
           }));
  if (!records_gradients(inputs)) {
    return gradients;
  }
  const auto rule = [passes](const Call& call, const Tensors& kept, const Tensors& grads,
                             const std::vector<bool>& needed) {
    const Trainables direction = as_trainables(grads);
    const Trainables of_inputs = hessian_product(for_formula(passes, call), kept[0], direction,
                                                 only(wanted_from(needed, 0), call.trainables()));
    return joined(of_inputs,
                  needed[kTrainables] ? tangent_of(passes, call, direction) : at::Tensor());
  };
  return as_trainables(
      attach("AttentionBackwardBackward", call, grad_out, joined(gradients, {}), {grad_out}, rule));
}

at::Tensor recorded_tangent(const Passes& passes, const Call& call, const Trainables& tangents) {
  const Tensors inputs = joined(call.trainables(), tangents);
  if (needs_formula(passes, inputs)) {
    return reference_tangent(for_formula(passes, call), tangents);
  }
  at::Tensor tangent = unrecorded(passes, call, [&] { return passes.tangent(call, tangents); });
  if (!records_gradients(inputs)) {
    return tangent;
  }
  const auto rule = [passes](const Call& kept_call, const Tensors& kept, const Tensors& grads,
                             const std::vector<bool>& needed) {
    const Call call = for_formula(passes, kept_call);
    const Trainables direction = as_trainables(kept);
    return joined(
        hessian_product(call, grads[0], direction, only(wanted_from(needed, 0), call.trainables())),
        reference_gradients(call, grads[0], only(wanted_from(needed, kTrainables), direction)));
  };
  return attach("AttentionTangentBackward", call, tangents, {tangent}, joined(tangents, {}),
                rule)[0];
}

Trainables differentiate(const std::function<at::Tensor(const Call&)>& function, const Call& call,
                         const at::Tensor& grad_out, const Wanted& wanted) {
  // An operator's kernel runs with autograd shut out.
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard with_autograd(
      keys.included_, keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  const at::AutoGradMode grad_mode(true);

  // Each input gets a node of its own: q, k and v may be one tensor, or come from one another.
  Trainables inputs = call.trainables();
  Tensors targets;
  for (std::size_t i = 0; i < kTrainables; ++i) {
    if (inputs[i].defined()) {
      inputs[i] = inputs[i].detach().requires_grad_(wanted[i]);
    }
    if (wanted[i]) {
      targets.push_back(inputs[i]);
    }
  }
  return spread(torch::autograd::grad({function(call.with(inputs))}, targets, {grad_out}), wanted);
}

Trainables spread(const Tensors& found, const Wanted& wanted) {
  Trainables gradients;
  auto next = found.begin();
  for (std::size_t i = 0; i < kTrainables; ++i) {
    gradients[i] = wanted[i] ? *next++ : at::Tensor();
  }
  return gradients;
}

}  // namespace headwise::ops
