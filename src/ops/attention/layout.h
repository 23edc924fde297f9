// Memory layouts that spare a module the copies around its attention call.
//
// A projection gives [B,L,heads * width]; attention wants [B,heads,L,width]. Both are views of
// the same memory, so outputs and gradients are allocated in the order that they arrived in.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

namespace headwise::ops {

using Qkv = std::array<at::Tensor, 3>;

/// Whether `x` is float32 values in the CPU's memory and no more, which the kernel can read.
inline bool is_plain_float(const at::Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kFloat && x.layout() == at::kStrided &&
         x.has_storage() && x.numel() > 0 && !x.is_neg() && !x._is_zerotensor() &&
         !x._fw_grad(/*level=*/0).defined();
}

/// [B,L,heads * width] -> [B,heads,L,width].
inline at::Tensor split_heads(const at::Tensor& x, std::int64_t heads) {
  return x.unflatten(-1, {heads, x.size(-1) / heads}).transpose(1, 2);
}

/// [B,heads,L,width] -> [B,L,heads * width].
inline at::Tensor merge_heads(const at::Tensor& x) { return x.transpose(1, 2).flatten(2); }

struct HeadSizes {
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t key_width;
  std::int64_t value_width;
};

/// The q, k and v that lie side by side in one projection, [B,L,H*D + G*D + G*Dv], as views.
/// Gradients that `empty_gradients` allocated flow back into it without a copy.
Qkv split_projection(const at::Tensor& projection, const HeadSizes& sizes);

/// Uninitialized float32 [B,H,L,width], with heads and tokens in the order that `x` has them.
at::Tensor empty_float_like(const at::Tensor& x, std::int64_t width);

/// Uninitialized float32 gradients, side by side in one tensor if the inputs are.
Qkv empty_gradients(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v);

}  // namespace headwise::ops
