#include "nn/query_key.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/rms_norm.h>

#include "ops/attention/call.h"
#include "ops/autocast.h"
#include "ops/layers/rotary.h"

namespace headwise::nn {
namespace {

constexpr double kQkNormEpsilon = 1e-6;

/// How many real tokens of its own segment come before each key: [S] or [B,S].
at::Tensor key_positions(const ops::Call& call) {
  const at::TensorOptions integers = call.k.options().dtype(at::kLong);
  if (!call.key_mask.defined() && !call.key_segments.defined()) {
    return at::arange(call.keys(), integers);
  }
  const at::Tensor real = call.key_mask.defined()
                              ? call.key_mask.to(at::kLong)
                              : call.key_segments.new_ones(call.key_segments.sizes());
  if (!call.key_segments.defined()) {
    return real.cumsum(1) - real;
  }
  // Sorting brings each segment together; the count at its start is then taken off.
  const auto [segments, order] = call.key_segments.sort(/*stable=*/true, 1, /*descending=*/false);
  const at::Tensor sorted_real = real.gather(1, order);
  const at::Tensor before = sorted_real.cumsum(1) - sorted_real;
  const at::Tensor starts = segments != segments.roll(1, 1);
  return before.scatter(1, order, before - std::get<0>((before * starts).cummax(1)));
}

/// A query takes the position of the key that it stands on, and counts on past either end.
at::Tensor query_positions(const ops::Call& call, const at::Tensor& of_keys) {
  at::Tensor places =
      at::arange(call.query_offset, call.query_offset + call.queries(), of_keys.options());
  if (call.keys() == 0) {
    return places;
  }
  const at::Tensor nearest = places.clamp(0, call.keys() - 1);
  return of_keys.index_select(-1, nearest) + (places - nearest);
}

/// The rotations of the keys, [S,*] or [B,S,*], from the shared table where it is long enough.
at::Tensor key_rotations(const ops::Call& call, const KeyValueCache* cache,
                         const RotaryOptions& options) {
  at::Tensor table =
      ops::first_rotations(call.k, call.keys() + (cache ? cache->length() : 0), options);
  if (table.defined() && !cache && !call.key_mask.defined() && !call.key_segments.defined()) {
    return table;
  }
  at::Tensor positions = key_positions(call);
  if (cache) {
    positions = positions + cache->real_lengths().unsqueeze(1);
  }
  return table.defined() ? at::embedding(table, positions)
                         : ops::rotations_at(call.k, positions, options);
}

}  // namespace

std::pair<at::Tensor, at::Tensor> normed_and_rotated(at::Tensor q, at::Tensor k, bool qk_norm,
                                                     const std::optional<RotaryOptions>& rotary,
                                                     const AttentionOptions& call,
                                                     const KeyValueCache* cache) {
  if (qk_norm) {
    const ops::AutocastScope keep_type(q.device().type(), std::nullopt);
    q = at::rms_norm(q, {q.size(-1)}, std::nullopt, kQkNormEpsilon);
    k = at::rms_norm(k, {k.size(-1)}, std::nullopt, kQkNormEpsilon);
  }
  if (!rotary) {
    return {q, k};
  }
  const ops::Call checked = ops::checked_call("attention", q, k, {},
                                              AttentionOptions()
                                                  .key_mask(call.key_mask())
                                                  .segments(call.segments())
                                                  .query_offset(call.query_offset()));
  ops::check_rotary(k, *rotary);
  const at::Tensor of_keys = key_rotations(checked, cache, *rotary);
  const bool stand_on_keys =
      checked.query_offset >= 0 && checked.query_offset + checked.queries() <= checked.keys();
  const at::Tensor of_queries =
      stand_on_keys
          ? of_keys.narrow(-2, checked.query_offset, checked.queries())
          : ops::rotations_at(q, query_positions(checked, key_positions(checked)), *rotary);
  const auto rotated = [](const at::Tensor& x, const at::Tensor& rotations) {
    return ops::rotated(x, rotations.dim() > x.dim() ? rotations.squeeze(0) : rotations);
  };
  return {rotated(q, of_queries), rotated(k, of_keys)};
}

}  // namespace headwise::nn
