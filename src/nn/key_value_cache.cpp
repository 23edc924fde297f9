#include "headwise/nn/key_value_cache.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "nn/module_options.h"
#include "ops/attention/call.h"
#include "ops/autocast.h"

namespace headwise {
namespace {

constexpr const char* kCacheName = "headwise::KeyValueCache";

std::vector<std::int64_t> integers_in(const char* name, const at::Tensor& x) {
  TORCH_CHECK(x.defined() && x.dim() == 1 && x.numel() > 0 &&
                  at::isIntegralType(x.scalar_type(), /*includeBool=*/false),
              kCacheName, ": ", name, " must be a 1-D tensor of at least one integer");
  const at::Tensor all = x.to(at::kCPU, at::kLong).contiguous();
  return {all.const_data_ptr<std::int64_t>(), all.const_data_ptr<std::int64_t>() + all.numel()};
}

}  // namespace

KeyValueCache::KeyValueCache(const KeyValueCacheOptions& options, std::int64_t kv_heads,
                             std::int64_t d_k, std::int64_t d_v,
                             const at::TensorOptions& tensor_options)
    : options_(options), type_(tensor_options.dtype().toScalarType()) {
  nn::check_positive(kCacheName, "batch", options.batch());
  nn::check_positive(kCacheName, "capacity", options.capacity());
  nn::check_positive(kCacheName, "window", options.window().value_or(1));
  nn::check_positive(kCacheName, "kv_heads", kv_heads);
  nn::check_positive(kCacheName, "d_k", d_k);
  nn::check_positive(kCacheName, "d_v", d_v);
  keys_ = at::empty({options.batch(), kv_heads, 0, d_k}, tensor_options);
  values_ = at::empty({options.batch(), kv_heads, 0, d_v}, tensor_options);
  real_ = at::empty({options.batch(), 1, 0}, tensor_options.dtype(at::kBool));
  real_lengths_ = at::zeros({options.batch()}, tensor_options.dtype(at::kLong));
  move_to(std::min(options.capacity(), most_capacity()));
}

at::Tensor KeyValueCache::attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                 const AttentionOptions& call) {
  check(q, k, v, call);
  const std::int64_t added = k.size(2);
  const at::Tensor& key_mask = call.key_mask();
  make_room(added);
  const at::ScalarType type = ops::autocast_input(k).scalar_type();
  store_as(held_ == 0 ? type : at::promote_types(type, keys_.scalar_type()));

  // The new tokens go behind those held, and count only once attention has succeeded.
  keys_.narrow(2, held_, added).copy_(k);
  values_.narrow(2, held_, added).copy_(v);
  const at::Tensor real = real_.select(1, 0).narrow(1, 0, held_ + added);
  real.narrow(1, held_, added).copy_(key_mask.defined() ? key_mask : real.new_ones({}));
  const bool has_padding = has_padding_ || key_mask.defined();
  AttentionOptions all = call;
  all.key_mask(has_padding ? real : at::Tensor())
      .mask(for_keys_held("mask", call.mask(), added))
      .bias(for_keys_held("bias", call.bias(), added));
  if (const std::int64_t forgotten = length_ - held_;
      forgotten > 0 && call.key_ranges().defined()) {
    all.key_ranges(call.key_ranges().clamp_min(forgotten) - forgotten);
  }
  at::Tensor out = attention(q, keys_.narrow(2, 0, held_ + added).to(type),
                             values_.narrow(2, 0, held_ + added).to(type), all);

  real_lengths_ = key_mask.defined() ? real_lengths_ + key_mask.sum(1) : real_lengths_ + added;
  has_padding_ = has_padding;
  length_ += added;
  held_ += added;
  if (capacity() > most_capacity()) {  // a chunk longer than the window was given room
    move_to(most_capacity());
  }
  return out;
}

void KeyValueCache::select(const at::Tensor& rows) {
  const std::vector<std::int64_t> numbers = integers_in("rows", rows);
  for (const std::int64_t row : numbers) {
    TORCH_CHECK(row >= 0 && row < options_.batch(), kCacheName, ": its rows are 0 to ",
                options_.batch() - 1, ", but row ", row, " was selected");
  }
  const at::Tensor chosen = rows.to(keys_.device(), at::kLong);
  const at::Tensor real_lengths = real_lengths_.index_select(0, chosen);
  rebuild(capacity(), [&](const at::Tensor& old) { return old.index_select(0, chosen); });
  real_lengths_ = real_lengths;
  options_.batch(std::ssize(numbers));
}

void KeyValueCache::truncate(std::int64_t length) {
  check_can_return_to(length);
  if (length == 0) {
    return clear();
  }
  const std::int64_t dropped = length_ - length;
  real_lengths_ = real_lengths_ - real_.select(1, 0).narrow(1, held_ - dropped, dropped).sum(1);
  length_ = length;
  held_ -= dropped;
}

void KeyValueCache::truncate(const at::Tensor& lengths) {
  std::vector<std::int64_t> each = integers_in("lengths", lengths);
  TORCH_CHECK(std::ssize(each) == options_.batch(), kCacheName, ": it holds a batch of ",
              options_.batch(), ", but there are ", each.size(), " lengths");
  std::ranges::for_each(each, [&](std::int64_t length) { check_can_return_to(length); });
  const std::int64_t longest = std::ranges::max(each);
  if (std::ranges::min(each) == longest) {
    return truncate(longest);
  }
  // A row that has forgotten tokens cannot be padded, so all keep only as many as the shortest.
  std::erase(each, 0);
  const std::int64_t forgotten = length_ - held_;
  const std::int64_t kept = forgotten == 0 ? longest : std::ranges::min(each) - forgotten;
  const at::Tensor ends = lengths.to(keys_.device(), at::kLong).unsqueeze(1) - forgotten;  // [B,1]
  const at::Tensor columns = at::arange(held_, ends.options());
  const at::Tensor dropped = (real_.select(1, 0).narrow(1, 0, held_) & (columns >= ends)).sum(1);
  const at::Tensor real_lengths = (real_lengths_ - dropped) * (ends.squeeze(1) > -forgotten);
  const at::Tensor sources = (ends - kept + columns.narrow(0, 0, kept)).unsqueeze(1);  // [B,1,kept]
  rebuild(capacity(), [&](const at::Tensor& old) {
    const at::Tensor places = sources.clamp_min(0);
    return old.dim() == 3
               ? old.gather(2, places) & (sources >= 0)
               : old.gather(2, places.unsqueeze(3).expand({-1, old.size(1), -1, old.size(3)}));
  });
  real_lengths_ = real_lengths;
  length_ = longest;
  has_padding_ = true;
}

void KeyValueCache::clear() {
  real_lengths_ = real_lengths_.new_zeros(real_lengths_.sizes());
  length_ = 0;
  held_ = 0;
  has_padding_ = false;
}

KeyValueCache KeyValueCache::clone() const {
  KeyValueCache copy(*this);
  copy.rebuild(capacity(), std::identity());
  return copy;
}

void KeyValueCache::check(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                          const AttentionOptions& call) const {
  TORCH_CHECK(v.defined(), kCacheName, ": v must be a defined tensor");
  ops::checked_call("KeyValueCache", ops::autocast_input(q), ops::autocast_input(k),
                    ops::autocast_input(v), AttentionOptions().key_mask(call.key_mask()));
  TORCH_CHECK(k.dim() == 4 && k.size(0) == keys_.size(0) && k.size(1) == keys_.size(1) &&
                  k.size(2) == q.size(2) && k.size(3) == keys_.size(3) &&
                  v.size(3) == values_.size(3),
              kCacheName, ": it holds a batch of ", keys_.size(0), " with ", keys_.size(1),
              " heads of widths ", keys_.size(3), " and ", values_.size(3),
              ", and takes one key for each query, but got q ", q.sizes(), ", k ", k.sizes(),
              ", v ", v.sizes());
  TORCH_CHECK(k.device() == keys_.device() &&
                  (k.scalar_type() == type_ || ops::autocast_is_on(k.device().type())),
              kCacheName, ": it holds ", type_, " on ", keys_.device(), ", but k is ",
              k.scalar_type(), " on ", k.device());
  TORCH_CHECK(
      !at::GradMode::is_enabled() || !(k.requires_grad() || v.requires_grad()), kCacheName,
      ": no gradient flows through a cache; decode under torch::NoGradGuard or torch.no_grad()");
  TORCH_CHECK(!call.segments().defined() && !call.query_offset(), kCacheName,
              ": the new tokens follow those seen, so segments and query_offset must be unset");
  if (const auto& window = options_.window()) {
    TORCH_CHECK(call.window().value_or(INT64_MAX) <= *window, kCacheName, ": it keeps a window of ",
                *window, " tokens, so each call must set a window of at most that");
  }
}

/// A mask or bias over all tokens seen, without the columns of those forgotten.
at::Tensor KeyValueCache::for_keys_held(const char* name, const at::Tensor& scores,
                                        std::int64_t added) const {
  if (!scores.defined() || scores.dim() == 0 || scores.size(-1) == 1) {
    return scores;
  }
  TORCH_CHECK(scores.size(-1) == length_ + added, kCacheName, ": ", name, " must span all ",
              length_ + added, " tokens, but got ", scores.sizes());
  return scores.narrow(-1, length_ - held_, held_ + added);
}

std::int64_t KeyValueCache::still_visible() const {
  return std::min(held_, options_.window().value_or(INT64_MAX) - 1);
}

/// Twice the window, so that the tokens move only once in every `window` steps.
std::int64_t KeyValueCache::most_capacity() const {
  return 2 * std::min(options_.window().value_or(INT64_MAX), INT64_MAX / 2);
}

void KeyValueCache::make_room(std::int64_t added) {
  if (held_ + added <= capacity()) {
    return;
  }
  const std::int64_t needed = still_visible() + added;
  const bool never_full = options_.capacity() >= options_.window().value_or(INT64_MAX);
  TORCH_CHECK(options_.grow() || never_full || needed <= capacity(), kCacheName,
              ": it is full: it holds ", held_, " tokens of ", capacity(), ", and ", added,
              " more were given; raise its capacity or let it grow");
  const bool may_double = options_.grow() || never_full;
  const std::int64_t spare = may_double ? std::min(options_.window().value_or(0) / 2, held_) : 0;
  move_to(
      std::max(needed + spare, may_double ? std::min(2 * capacity(), most_capacity()) : capacity()),
      added);
}

void KeyValueCache::store_as(at::ScalarType type) {
  if (type != keys_.scalar_type()) {
    const c10::InferenceMode usable_in_any_mode(false);
    std::tie(keys_, values_) = std::tuple(keys_.to(type), values_.to(type));
  }
}

/// Moves the tokens that are still visible to the front of new memory. Up to half a window of older
/// ones come along for `truncate`, as far as they leave room for `added` more.
void KeyValueCache::move_to(std::int64_t capacity, std::int64_t added) {
  const std::int64_t spare = std::min(options_.window().value_or(0) / 2, held_ - still_visible());
  const std::int64_t kept =
      std::max(still_visible(), std::min(still_visible() + spare, capacity - added));
  rebuild(capacity, [&](const at::Tensor& old) { return old.narrow(2, held_ - kept, kept); });
}

void KeyValueCache::rebuild(std::int64_t capacity,
                            const std::function<at::Tensor(const at::Tensor&)>& held) {
  const c10::InferenceMode usable_in_any_mode(false);
  std::int64_t count = 0;
  const auto moved = [&](const at::Tensor& old) {
    const at::Tensor tokens = held(old.narrow(2, 0, held_));
    std::vector<std::int64_t> sizes = tokens.sizes().vec();
    count = std::exchange(sizes[2], capacity);
    at::Tensor fresh = old.new_empty(sizes);
    fresh.narrow(2, 0, count).copy_(tokens);
    return fresh;
  };
  // All three are allocated before any is replaced, in case memory runs out.
  std::tie(keys_, values_, real_) = std::tuple(moved(keys_), moved(values_), moved(real_));
  held_ = count;
}

void KeyValueCache::check_can_return_to(std::int64_t length) const {
  TORCH_CHECK(length >= 0 && length <= length_, kCacheName, ": it has ", length_,
              " tokens, so it cannot be truncated to ", length);
  const std::int64_t forgotten = length_ - held_;
  const std::int64_t least = forgotten + options_.window().value_or(1) - 1;
  TORCH_CHECK(forgotten == 0 || length == 0 || length >= least, kCacheName,
              ": its window has forgotten the first ", forgotten,
              " tokens, so it can be truncated to 0, or to ", least, " or more, but not to ",
              length);
}

}  // namespace headwise
