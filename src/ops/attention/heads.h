// From one projection to heads and back, with no copy in either pass.
//
// A projection gives [B,L,heads * width], and attention takes [B,heads,L,width]. Both are views of
// the same memory, so outputs and gradients are allocated in the order that the inputs had.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

namespace headwise::ops {

using Qkv = std::array<at::Tensor, 3>;

/// [B,L,heads * width] -> [B,heads,L,width].
inline at::Tensor split_heads(const at::Tensor& x, std::int64_t heads) {
  return x.unflatten(-1, {heads, x.size(-1) / heads}).transpose(1, 2);
}

/// [B,heads,L,width] -> [B,L,heads * width].
inline at::Tensor concatenate_heads(const at::Tensor& x) { return x.transpose(1, 2).flatten(2); }

struct Heads {
  std::int64_t count;
  std::int64_t width;
};
using QkvHeads = std::array<Heads, 3>;

/// The Q, K and V that lie side by side in `projection`, [B,L,*], as views [B,heads,L,width].
/// Gradients from `empty_gradients` flow back into it without a copy.
Qkv split_projection(const at::Tensor& projection, const QkvHeads& heads);

/// Whether [B,H,L,*] lies in memory as [B,L,H,*].
inline bool has_heads_side_by_side(const at::Tensor& x) {
  return x.sym_stride(1) < x.sym_stride(2);
}

/// Uninitialized [B,H,L,width], with heads and tokens in the order that `x` has them.
at::Tensor empty_heads_like(const at::Tensor& x, const c10::SymInt& width, at::ScalarType type);

/// Room for a `kernel::Normalizer` for each query.
at::Tensor empty_normalizers(const at::Tensor& q);

/// Uninitialized gradients, side by side in one tensor if the inputs are, unless `apart`.
Qkv empty_gradients(const Qkv& inputs, at::ScalarType type, bool apart);

/// Whether the rows of a 4-D `x` are dense, distinct and, on a GPU, start on 16 bytes.
bool has_kernel_rows(const at::Tensor& x);
/// `x` in such rows, copied only if needed; and the same with zeros added up to `width`.
at::Tensor with_kernel_rows(const at::Tensor& x);
at::Tensor padded_to(std::int64_t width, const at::Tensor& x);

}  // namespace headwise::ops
