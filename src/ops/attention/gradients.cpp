#include "ops/attention/gradients.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "ops/attention/reference.h"
#include "ops/autocast.h"

namespace headwise::ops {
namespace {

using torch::autograd::AutogradContext;
using OptionalTensor = std::optional<at::Tensor>;
using Tensors = std::vector<at::Tensor>;

constexpr std::array kCallTensors{&Call::q,        &Call::k,
                                  &Call::v,        &Call::bias,
                                  &Call::sinks,    &Call::mask,
                                  &Call::key_mask, &Call::query_segments,
                                  &Call::alibi,    &Call::key_segments,
                                  &Call::seed};

/// What a backward pass needs beside tensors.
struct Saved : torch::CustomClassHolder {
  Settings settings;
  Passes passes;
};

/// The tensors go through autograd, which notices if one is changed before the backward pass.
void save(AutogradContext* context, const Call& call, const Passes& passes, Tensors results) {
  for (const auto member : kCallTensors) {
    results.push_back(call.*member);
  }
  context->save_for_backward(std::move(results));
  auto saved = c10::make_intrusive<Saved>();
  saved->settings = static_cast<const Settings&>(call);
  saved->passes = passes;
  context->saved_data["call"] = c10::IValue::make_capsule(std::move(saved));
}

struct Restored {
  Call call;
  Passes passes;
  Tensors results;
  Wanted wanted{};

  explicit Restored(AutogradContext* context) : results(context->get_saved_variables()) {
    const auto saved =
        c10::static_intrusive_pointer_cast<Saved>(context->saved_data["call"].toCapsule());
    static_cast<Settings&>(call) = saved->settings;
    passes = saved->passes;
    const std::size_t count = results.size() - kCallTensors.size();
    for (std::size_t i = 0; i < kCallTensors.size(); ++i) {
      call.*kCallTensors[i] = results[count + i];
    }
    results.resize(count);
    const Trainables inputs = call.trainables();
    std::size_t edge = 0;  // an option that was not given has none
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      wanted[i] = inputs[i].defined() && context->needs_input_grad(edge++);
    }
  }
};

struct Attention : torch::autograd::Function<Attention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*q*/,
                            const at::Tensor& /*k*/, const at::Tensor& /*v*/,
                            const OptionalTensor& /*bias*/, const OptionalTensor& /*sinks*/,
                            const Passes& passes, const Call& call) {
    const Tensors results = passes.forward(call);
    save(context, call, passes, results);
    return results.front();
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const Restored saved(context);
    const Call& call = saved.call;
    const bool recorded = at::GradMode::is_enabled();
    TORCH_CHECK(!recorded || call.dropout == 0 || call.seed.defined(),
                "headwise::attention: the dropout of LibTorch's GPU kernels cannot be "
                "differentiated twice; use the reference backend");
    const AutocastScope types_are_settled(call.q.device().type(), std::nullopt);
    // Autograd may pass zeros that have no memory.
    const at::Tensor grad_out = grads[0]._is_zerotensor() ? grads[0].clone() : grads[0];
    const auto [q, k, v, bias, sinks] =
        recorded ? differentiate(reference_attention, call, grad_out, saved.wanted)
                 : saved.passes.backward(call, saved.results, grad_out, saved.wanted);
    return {q, k, v, bias, sinks, {}, {}};
  }
};

bool records_gradients(const Call& call) {
  const Trainables inputs = call.trainables();
  return at::GradMode::is_enabled() && std::ranges::any_of(inputs, [](const at::Tensor& x) {
           return x.defined() && x.requires_grad();
         });
}

OptionalTensor if_given(const at::Tensor& x) {
  return x.defined() ? OptionalTensor(x) : std::nullopt;
}

}  // namespace

at::Tensor run_with_gradients(const Call& call, const Passes& passes) {
  for (const at::Tensor& x : call.trainables()) {
    TORCH_CHECK(!x.defined() || !x._fw_grad(/*level=*/0).defined(),
                "headwise::attention: forward-mode derivatives need the reference backend");
  }
  if (!records_gradients(call)) {
    return passes.forward(call).front();
  }
  return Attention::apply(call.q, call.k, call.v, if_given(call.bias), if_given(call.sinks), passes,
                          call);
}

Trainables differentiate(const std::function<at::Tensor(const Call&)>& function, const Call& call,
                         const at::Tensor& grad_out, const Wanted& wanted) {
  const bool recorded = at::GradMode::is_enabled();
  const at::AutoGradMode grad_mode(true);

  // Each input gets a node of its own: q, k and v may be one tensor, or come from one another.
  Trainables inputs = call.trainables();
  Tensors targets;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined()) {
      inputs[i] = recorded ? inputs[i].alias() : inputs[i].detach().requires_grad_(wanted[i]);
    }
    if (wanted[i]) {
      targets.push_back(inputs[i]);
    }
  }
  const Tensors found = torch::autograd::grad({function(call.with(inputs))}, targets, {grad_out},
                                              /*retain_graph=*/recorded, /*create_graph=*/recorded);
  Trainables gradients;
  auto next = found.begin();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    gradients[i] = wanted[i] ? *next++ : at::Tensor();
  }
  return gradients;
}

}  // namespace headwise::ops
