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

void check_own_positions(const ops::CallTensors& call, const c10::SymInt& query_offset,
                         const at::Tensor& positions) {
  TORCH_CHECK(call.q.sym_size(2) == call.k.sym_size(2) && query_offset == 0,
              "headwise: positions serve both queries and keys, so those must be the same tokens");
  ops::check_positions(call.k, positions);
}

/// The options that positions depend on.
AttentionOptions placing(const AttentionOptions& call) {
  return AttentionOptions()
      .key_mask(call.key_mask())
      .segments(call.segments())
      .query_segments(call.query_segments())
      .query_offset(call.query_offset());
}

/// The rotations of the keys and of the queries. It takes any `positions` out of `options`.
std::array<at::Tensor, 2> rotations_of(const at::Tensor& q, const at::Tensor& k,
                                       const RotaryOptions& rotary, AttentionOptions& options,
                                       const KeyValueCache* cache) {
  const ops::Call call = ops::checked_call("attention", q, k, {}, placing(options));
  ops::check_rotary(k, rotary);
  if (const at::Tensor positions = std::exchange(options.positions(), {}); positions.defined()) {
    check_own_positions(call, call.query_offset, positions);
    const at::Tensor of_both = ops::rotations_at(k, positions, rotary);
    return {of_both, of_both};
  }
  const at::Tensor of_keys = key_rotations(call, cache, rotary);
  if (call.query_offset >= 0 && call.query_offset + call.queries() <= call.keys()) {
    return {of_keys, of_keys.narrow(-2, call.query_offset, call.queries())};
  }
  return {of_keys, ops::rotations_at(
                       q, query_positions(call, call.query_offset, key_positions(call)), rotary)};
}

}  // namespace

std::pair<at::Tensor, at::Tensor> normed_and_rotated(at::Tensor q, at::Tensor k, bool qk_norm,
                                                     const std::optional<RotaryOptions>& rotary,
                                                     AttentionOptions& call,
                                                     const KeyValueCache* cache) {
  if (qk_norm) {
    q = ops::rms_normed(q);
    k = ops::rms_normed(k);
  }
  if (!rotary) {
    return {q, k};
  }
  const auto [of_keys, of_queries] = rotations_of(q, k, *rotary, call, cache);
  const auto rotated = [](const at::Tensor& x, const at::Tensor& rotations) {
    return ops::rotated(x, rotations.dim() > x.dim() ? rotations.squeeze(0) : rotations);
  };
  return {rotated(q, of_queries), rotated(k, of_keys)};
}

ops::Qkv split_normed_and_rotated(const at::Tensor& projection, const ops::QkvHeads& heads,
                                  bool qk_norm, const std::optional<RotaryOptions>& rotary,
                                  AttentionOptions& call, const KeyValueCache* cache) {
  const auto [q, k, v] = ops::split_projection(projection, heads);
  ops::QueriesAndKeys steps{q.size(1) + k.size(1), k.size(3), qk_norm};
  const bool turns_all = !rotary || ops::turned_width(k.size(3), *rotary) == k.size(3);
  if (!(qk_norm || rotary) || !turns_all || call.query_offset().value_or(0) != 0 ||
      !ops::gpu_takes(projection, steps)) {
    const auto [queries, keys] = normed_and_rotated(q, k, qk_norm, rotary, call, cache);
    return {queries, keys, v};
  }
  if (rotary) {
    steps.rotations = rotations_of(q, k, *rotary, call, cache)[0];
  }
  return ops::split_projection(ops::normed_and_rotated_on_gpu(projection, steps), heads);
}

ops::CallTensors normed_and_rotated_for_tracing(ops::CallTensors call, bool qk_norm,
                                                const std::optional<RotaryOptions>& rotary,
                                                const std::optional<c10::SymInt>& query_offset,
                                                const at::Tensor& positions) {
  TORCH_CHECK(rotary || !positions.defined(),
              "headwise: positions are for a module that has rotary positions");
  if (qk_norm) {
    call.q = ops::rms_normed(call.q);
    call.k = ops::rms_normed(call.k);
  }
  if (rotary) {
    ops::check_rotary(call.k, *rotary);
    const c10::SymInt offset = query_offset.value_or(call.k.sym_size(2) - call.q.sym_size(2));
    if (positions.defined()) {
      check_own_positions(call, offset, positions);
    }
    const at::Tensor of_keys = positions.defined() ? positions : key_positions(call);
    call.q = ops::rotated_for_tracing(call.q, query_positions(call, offset, of_keys), *rotary);
    call.k = ops::rotated_for_tracing(call.k, of_keys, *rotary);
  }
  return call;
}

}  // namespace headwise::nn
