#pragma once

#include <ATen/core/Tensor.h>
#include <torch/arg.h>

#include <cstdint>
#include <functional>
#include <optional>

#include "headwise/ops/attention.h"

namespace headwise {

struct KeyValueCacheOptions {
  KeyValueCacheOptions(std::int64_t batch, std::int64_t capacity)
      : batch_(batch), capacity_(capacity) {}

  TORCH_ARG(std::int64_t, batch);
  /// The tokens to allocate room for ahead.
  TORCH_ARG(std::int64_t, capacity);
  /// The widest `window` that calls will use. The cache then forgets older tokens, and between
  /// calls never has room for more than twice the window.
  TORCH_ARG(std::optional<std::int64_t>, window);
  /// Whether a full cache grows, or throws. One with room for its window is never full.
  TORCH_ARG(bool, grow) = true;
};

/// The keys and values of the tokens seen so far, for decoding. The caller owns it: one for each
/// layer and each batch of sequences.
class KeyValueCache {
 public:
  /// `MultiHeadAttention::make_cache` fills in the sizes. Throws if one is not positive.
  KeyValueCache(const KeyValueCacheOptions& options, std::int64_t kv_heads, std::int64_t d_k,
                std::int64_t d_v, const at::TensorOptions& tensor_options = {});

  /// Appends `k` [B,G,L,D] and `v` [B,G,L,Dv], and attends from `q` [B,H,L,D] to all tokens.
  ///
  /// `key_mask` is [B,L], for the new tokens alone, and is remembered. `mask` and `bias` span
  /// all `length() + L` keys, and `key_ranges` count them. `segments` and `query_offset` are
  /// refused, and so are keys that require a gradient. After an error the cache is as it was.
  at::Tensor attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                    const AttentionOptions& call = {});

  /// The tokens seen, padding included.
  std::int64_t length() const { return length_; }
  /// [B]: the real tokens of each sequence, which is the position of its next one.
  const at::Tensor& real_lengths() const { return real_lengths_; }
  /// The tokens that there is room for now.
  std::int64_t capacity() const { return keys_.size(2); }
  const KeyValueCacheOptions& options() const { return options_; }

  /// Views of the tokens held, [B,G,tokens,D] and [B,G,tokens,Dv], valid until the next call.
  /// They have autocast's type while all the tokens were added under it.
  at::Tensor keys() const { return keys_.narrow(2, 0, held_); }
  at::Tensor values() const { return values_.narrow(2, 0, held_); }

  /// Goes on with the sequences `rows`, integer [N], which may reorder, repeat or leave out any.
  /// This and `truncate` read their tensor on the host, and throw with the cache unchanged.
  void select(const at::Tensor& rows);
  /// Rolls back to the first `length` tokens, counted as `length()` counts them. With a window, the
  /// last half window of tokens can always be taken back, unless the cache may not grow; it throws
  /// if the next token would see one that is forgotten.
  void truncate(std::int64_t length);
  /// The same with integer `lengths` [B]. Shorter rows then get padding before them, so that all
  /// end at the largest length.
  void truncate(const at::Tensor& lengths);

  /// Forgets every token and keeps the memory.
  void clear();
  /// An independent copy, to continue the same sequences in another way.
  KeyValueCache clone() const;

  KeyValueCache(KeyValueCache&&) = default;
  KeyValueCache& operator=(KeyValueCache&&) = default;
  KeyValueCache& operator=(const KeyValueCache&) = delete;
  ~KeyValueCache() = default;

 private:
  KeyValueCache(const KeyValueCache&) = default;  // would share the memory

  void check(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
             const AttentionOptions& call) const;
  at::Tensor for_keys_held(const char* name, const at::Tensor& scores, std::int64_t added) const;
  std::int64_t still_visible() const;
  std::int64_t most_capacity() const;
  void make_room(std::int64_t added);
  void store_as(at::ScalarType type);
  void move_to(std::int64_t capacity, std::int64_t added = 0);
  void check_can_return_to(std::int64_t length) const;
  /// Gives each of the three tensors new memory, which starts with `held(old)`.
  void rebuild(std::int64_t capacity, const std::function<at::Tensor(const at::Tensor&)>& held);

  KeyValueCacheOptions options_;
  at::ScalarType type_;  // of the keys that it takes outside autocast
  at::Tensor keys_;      // [B,G,capacity,D]
  at::Tensor values_;    // [B,G,capacity,Dv]
  at::Tensor real_;      // [B,1,capacity], false for padding
  at::Tensor real_lengths_;
  std::int64_t length_ = 0;
  std::int64_t held_ = 0;
  bool has_padding_ = false;
};

}  // namespace headwise
