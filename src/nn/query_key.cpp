#include "nn/query_key.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros_like.h>

#include "ops/layers/gpu_layers.h"
#include "ops/layers/rotary.h"

namespace headwise::nn {
namespace {

/// How many real tokens of its own segment come before each key: [S] or [B,S].
at::Tensor key_positions(const ops::CallTensors& call) {
  if (!call.key_mask.defined() && !call.key_segments.defined()) {
    return at::arange(call.k.sym_size(2), call.k.options().dtype(at::kLong));
  }
  const at::Tensor real =
      call.key_mask.defined() ? call.key_mask.to(at::kLong) : at::ones_like(call.key_segments);
  if (!call.key_segments.defined()) {
    return real.cumsum(1) - real;
  }
  // Sorting brings each segment together; the count at its start is then taken off.
  // ONNX has neither a stable sort nor cummax, so the segments are ranked and sorted again.
  const auto [segments, any_order] = call.key_segments.sort(1);
  const at::Tensor starts = (segments != segments.roll(1, 1)).to(at::kLong);
  const at::Tensor rank = starts.cumsum(1) - starts.slice(1, 0, 1);
  const at::Tensor again = std::get<1>((rank * (1LL << 32) + any_order).sort(1));
  const at::Tensor order = any_order.gather(1, again);
  const at::Tensor sorted_real = real.gather(1, order);
  const at::Tensor before = sorted_real.cumsum(1) - sorted_real;
  const at::Tensor at_starts = at::zeros_like(before).scatter_add(1, rank, before * starts);
  return before.scatter(1, order, before - at_starts.gather(1, rank));
}

/// A query takes the position of the key that it stands on, and counts on past either end.
at::Tensor query_positions(const ops::CallTensors& call, const c10::SymInt& query_offset,
                           const at::Tensor& of_keys) {
  const auto [batch, heads, queries, keys] = call.score_sizes();
  at::Tensor places = at::arange(query_offset, query_offset + queries, of_keys.options());
  if (keys == 0) {
    return places;
  }
  const at::Tensor nearest = places.clamp(0, keys - 1);
  return of_keys.index_select(-1, nearest) + (places - nearest);
}

/// The rotations of the keys, [S,*] or [B,S,*], from those that are cached where they are enough.
at::Tensor key_rotations(const ops::Call& call, const KeyValueCache* cache,
                         const RotaryOptions& options) {
  at::Tensor first =
      ops::first_rotations(call.k, call.keys() + (cache ? cache->length() : 0), options);
  if (first.defined() && !cache && !call.key_mask.defined() && !call.key_segments.defined()) {
    return first;
  }
  at::Tensor positions = key_positions(call);
  if (cache) {
    positions = positions + cache->real_lengths().unsqueeze(1);
  }
  return first.defined() ? at::embedding(first, positions)
                         : ops::rotations_at(call.k, positions, options);
}

/// The options that positions depend on.
AttentionOptions placing(const AttentionOptions& call) {
  return AttentionOptions()
      .key_mask(call.key_mask())
      .segments(call.segments())
      .query_segments(call.query_segments())
      .query_offset(call.query_offset());
}

}  // namespace

std::pair<at::Tensor, at::Tensor> normed_and_rotated(at::Tensor q, at::Tensor k, bool qk_norm,
                                                     const std::optional<RotaryOptions>& rotary,
                                                     const AttentionOptions& call,
                                                     const KeyValueCache* cache) {
  if (qk_norm) {
    q = ops::rms_normed(q);
    k = ops::rms_normed(k);
  }
  if (!rotary) {
    return {q, k};
  }
  const ops::Call checked = ops::checked_call("attention", q, k, {}, placing(call));
  ops::check_rotary(k, *rotary);
  const at::Tensor of_keys = key_rotations(checked, cache, *rotary);
  const bool stand_on_keys =
      checked.query_offset >= 0 && checked.query_offset + checked.queries() <= checked.keys();
  const at::Tensor of_queries =
      stand_on_keys
          ? of_keys.narrow(-2, checked.query_offset, checked.queries())
          : ops::rotations_at(
                q, query_positions(checked, checked.query_offset, key_positions(checked)), *rotary);
  const auto rotated = [](const at::Tensor& x, const at::Tensor& rotations) {
    return ops::rotated(x, rotations.dim() > x.dim() ? rotations.squeeze(0) : rotations);
  };
  return {rotated(q, of_queries), rotated(k, of_keys)};
}

ops::Qkv split_normed_and_rotated(const at::Tensor& projection, const ops::QkvHeads& heads,
                                  bool qk_norm, const std::optional<RotaryOptions>& rotary,
                                  const AttentionOptions& call, const KeyValueCache* cache) {
  const auto [q, k, v] = ops::split_projection(projection, heads);
  ops::QueriesAndKeys steps{q.size(1) + k.size(1), k.size(3), qk_norm};
  if (!(qk_norm || rotary) || call.query_offset().value_or(0) != 0 ||
      !ops::gpu_takes(projection, steps)) {
    const auto [queries, keys] = normed_and_rotated(q, k, qk_norm, rotary, call, cache);
    return {queries, keys, v};
  }
  if (rotary) {
    ops::check_rotary(k, *rotary);
    steps.rotations =
        key_rotations(ops::checked_call("attention", q, k, {}, placing(call)), cache, *rotary);
  }
  return ops::split_projection(ops::normed_and_rotated_on_gpu(projection, steps), heads);
}

ops::CallTensors normed_and_rotated_for_tracing(ops::CallTensors call, bool qk_norm,
                                                const std::optional<RotaryOptions>& rotary,
                                                const std::optional<c10::SymInt>& query_offset) {
  if (qk_norm) {
    call.q = ops::rms_normed(call.q);
    call.k = ops::rms_normed(call.k);
  }
  if (rotary) {
    ops::check_rotary(call.k, *rotary);
    const at::Tensor of_keys = key_positions(call);
    const c10::SymInt offset = query_offset.value_or(call.k.sym_size(2) - call.q.sym_size(2));
    call.q = ops::rotated_for_tracing(call.q, query_positions(call, offset, of_keys), *rotary);
    call.k = ops::rotated_for_tracing(call.k, of_keys, *rotary);
  }
  return call;
}

}  // namespace headwise::nn
