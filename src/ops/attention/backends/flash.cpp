// The flash backend: hands tensors to the SIMD kernel.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "kernel/cpu/attention/attention.h"
#include "ops/attention/backends/backends.h"
#include "ops/attention/gradients.h"
#include "ops/attention/heads.h"
#include "ops/cpu.h"

namespace headwise::ops {
namespace {

kernel::Element element_of(at::ScalarType type) {
  switch (type) {
    case at::kBFloat16:
      return kernel::Element::BFloat16;
    case at::kHalf:
      return kernel::Element::Float16;
    case at::kBool:
      return kernel::Element::Bool;
    default:
      return kernel::Element::Float32;
  }
}

/// A dimension of size 1 gets stride 0, which broadcasts it.
kernel::Strides strides_of(const at::Tensor& x) {
  const auto along = [&](std::int64_t dim) { return x.size(dim) == 1 ? 0 : x.stride(dim); };
  return {along(0), along(1), along(2), along(3)};
}

kernel::Output as_output(const at::Tensor& x) {
  return x.defined() ? kernel::Output{x.data_ptr<float>(), strides_of(x)} : kernel::Output{};
}

kernel::Normalizer* as_normalizers(const at::Tensor& x) {
  return static_cast<kernel::Normalizer*>(x.data_ptr());
}

/// Turns tensors into pointers, and keeps alive the copies that some of them need.
class KernelInputs {
 public:
  kernel::Input strided(const at::Tensor& x) {
    if (!x.defined()) {
      return {};
    }
    const at::Tensor& plain = kept_.emplace_back(x.resolve_neg());
    return {plain.const_data_ptr(), element_of(x.scalar_type()), strides_of(plain)};
  }

  kernel::Problem problem(const Call& call) {
    const auto seed = call.dropout > 0 ? call.seed.item<std::int64_t>() : 0;
    return {.batch = call.batch(),
            .heads = call.heads(),
            .kv_heads = call.kv_heads(),
            .queries = call.queries(),
            .keys = call.keys(),
            .key_width = call.k.size(3),
            .value_width = call.v.size(3),
            .q = strided(call.q),
            .k = strided(call.k),
            .v = strided(call.v),
            .scale = static_cast<float>(call.scale),
            .softcap = static_cast<float>(call.softcap),
            .query_offset = call.query_offset,
            .reach_back = call.reach_back,
            .reach_ahead = call.reach_ahead,
            .mask = strided(call.mask),
            .bias = strided(call.bias),
            .key_mask = dense<std::uint8_t>(call.key_mask),
            .segments = dense<std::int64_t>(call.key_segments),
            .alibi = dense<float>(call.alibi),
            .sinks = dense<float>(call.sinks),
            .dropout = {call.dropout, static_cast<std::uint64_t>(seed)}};
  }

 private:
  template <class T>
  const T* dense(const at::Tensor& x) {
    return x.defined() ? static_cast<const T*>(
                             kept_.emplace_back(x.resolve_neg().contiguous()).const_data_ptr())
                       : nullptr;
  }

  std::vector<at::Tensor> kept_;
};

std::vector<at::Tensor> flash_forward(const Call& call) {
  const at::Tensor out = empty_float_like(call.q, call.v.size(3));
  const at::Tensor normalizers =
      at::empty({call.batch(), call.heads(), call.queries(), 2}, out.options());
  KernelInputs inputs;
  kernel::forward(inputs.problem(call), {as_output(out), as_normalizers(normalizers)},
                  torch_workers());
  return {out.to(call.q.scalar_type()), normalizers};
}

/// The gradients are float32; autograd casts each to its input's type.
Trainables flash_backward(const Call& call, const std::vector<at::Tensor>& results,
                          const at::Tensor& grad_out, const Wanted& wanted) {
  const auto [q, k, v] = empty_gradients(call.q, call.k, call.v);
  const at::Tensor bias = wanted[kBias] ? at::zeros(call.bias.sizes(), q.options()) : at::Tensor();
  const at::Tensor sinks =
      wanted[kSinks] ? at::empty(call.q.sizes().slice(0, 3), q.options()) : at::Tensor();
  // autograd may pass zeros that have no memory
  const at::Tensor grad = grad_out._is_zerotensor() ? grad_out.clone() : grad_out;

  KernelInputs inputs;
  kernel::backward(inputs.problem(call),
                   {inputs.strided(results[0]), inputs.strided(grad), as_normalizers(results[1])},
                   {as_output(q), as_output(k), as_output(v), as_output(bias),
                    sinks.defined() ? sinks.data_ptr<float>() : nullptr},
                   torch_workers());
  return {q, k, v, bias, sinks.defined() ? sinks.sum(at::IntArrayRef{0, 2}) : sinks};
}

}  // namespace

Refusal why_flash_declines(const Call& call, bool /*named*/) {
  if (!call.q.is_cpu()) {
    return c10::str("runs only on the CPU, but q is on ", call.q.device());
  }
  if (call.q.scalar_type() == at::kDouble) {
    return "sums in float32, so it does not take float64";
  }
  return std::nullopt;
}

at::Tensor flash_attention(const Call& call) {
  return run_with_gradients(call, {flash_forward, flash_backward});
}

}  // namespace headwise::ops
