// From tensors to the pointers and strides that headwise's own kernels take.
#pragma once

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "ops/attention/call.h"
#include "ops/gpu.h"

namespace headwise::ops {

/// A dimension of size 1 gets stride 0, which broadcasts it.
inline kernel::Strides strides_of(const at::Tensor& x) {
  const auto along = [&](std::int64_t dim) { return x.size(dim) == 1 ? 0 : x.stride(dim); };
  return {along(0), along(1), along(2), along(3)};
}

/// `x` is float32, or undefined.
inline kernel::Output as_output(const at::Tensor& x) {
  return x.defined() ? kernel::Output{x.data_ptr<float>(), strides_of(x)} : kernel::Output{};
}

/// The entries of `relative_bias` that the call reaches, and the one of query i and key i.
struct RelativeEntries {
  explicit RelativeEntries(const Call& call)
      : origin(call.relative_bias.size(1) / 2 - call.query_offset - call.alibi_gap) {
    const auto entry = [&](std::int64_t ahead) {
      return std::clamp<std::int64_t>(origin + ahead, 0, call.relative_bias.size(1) - 1);
    };
    reached = {entry(1 - call.queries()), entry(call.keys() - 1) + 1};
  }

  std::int64_t origin;
  Range reached;
};

/// Keeps alive the copies that some tensors need.
class KernelInputs {
 public:
  kernel::Input strided(const at::Tensor& x) {
    if (!x.defined()) {
      return {};
    }
    const at::Tensor& plain = kept_.emplace_back(x.resolve_neg());
    return {plain.const_data_ptr(), element_of(x.scalar_type()), strides_of(plain)};
  }

  /// Without the seed of dropout, which only the call's own device can read.
  kernel::Problem problem(const Call& call) {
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
            .query_segments = dense<std::int64_t>(call.segments_of_queries()),
            .key_ranges = key_ranges(call),
            .relative_bias = relative_bias(call),
            .alibi = dense<float>(call.alibi),
            .sinks = dense<float>(call.sinks),
            .dropout = {call.dropout},
            .features = call.features};
  }

 private:
  kernel::KeyRanges key_ranges(const Call& call) {
    if (!call.key_ranges.defined()) {
      return {};
    }
    const auto* ranges = dense<Range>(call.key_ranges);
    const kernel::Strides numbers = strides_of(kept_.back());
    return {
        ranges, {numbers.batch / 2, numbers.head / 2, numbers.row / 2}, call.key_ranges.size(3)};
  }

  kernel::RelativeBias relative_bias(const Call& call) {
    if (!call.relative_bias.defined()) {
      return {};
    }
    const auto [origin, reached] = RelativeEntries(call);
    return {dense<float>(call.relative_bias.slice(1, reached.begin, reached.end)), reached.size(),
            origin - reached.begin};
  }

  template <class T>
  const T* dense(const at::Tensor& x) {
    return x.defined() ? static_cast<const T*>(
                             kept_.emplace_back(x.resolve_neg().contiguous()).const_data_ptr())
                       : nullptr;
  }

  std::vector<at::Tensor> kept_;
};

/// Where a kernel leaves the float32 gradients of the biases and the sinks, if they are wanted.
struct BiasGradients {
  BiasGradients(const Call& call, const Wanted& wanted) {
    const at::TensorOptions floats = call.q.options().dtype(at::kFloat);
    bias = wanted[kBias] ? at::zeros(call.bias.sizes(), floats) : at::Tensor();
    sinks = wanted[kSinks] ? at::empty(call.q.sizes().slice(0, 3), floats) : at::Tensor();
    if (wanted[kRelativeBias]) {
      const Range reached = RelativeEntries(call).reached;
      relative_bias = at::zeros({call.heads(), reached.size()}, floats);
      unreached = {reached.begin, call.relative_bias.size(1) - reached.end};
    }
  }
  /// All gradients, once the kernel has run.
  Trainables after(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const {
    return {
        q,
        k,
        v,
        bias,
        sinks.defined() ? sinks.sum(at::IntArrayRef{0, 2}) : sinks,
        relative_bias.defined() ? at::constant_pad_nd(relative_bias, unreached) : relative_bias};
  }

  at::Tensor bias;
  at::Tensor sinks;          // [B,H,L]
  at::Tensor relative_bias;  // without the entries at either end that are `unreached`
  std::array<std::int64_t, 2> unreached{};
};

}  // namespace headwise::ops
