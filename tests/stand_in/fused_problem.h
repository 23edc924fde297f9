// The arithmetic that LibTorch's three fused attention kernels share, in float32.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

namespace headwise::stand_in {

struct FusedProblem {
  at::Tensor q, k, v;  // [B,H,L,D], [B,G,S,D], [B,G,S,Dv]
  double scale = 1;
  at::Tensor hidden;  // [L,S], or undefined
  at::Tensor bias;    // [B,H,L,S], or undefined
  at::Tensor kept;    // [B,H,L,S], dropout's factor for each weight, or undefined

  /// The output, laid out as [B,L,H,Dv], and the log-sum-exp [B,H,L].
  std::array<at::Tensor, 2> forward() const;
  /// The gradients of q, k, v and the bias. As in the kernels, `out` and `lse` are trusted.
  std::array<at::Tensor, 4> backward(const at::Tensor& grad_out, const at::Tensor& out,
                                     const at::Tensor& lse) const;

  /// Hides from query i the keys outside i + first to i + last.
  void hide_outside(std::int64_t first, std::int64_t last);
  /// Uniform numbers [B,H,L,S] that follow from the first element of `seed`.
  at::Tensor uniform(const at::Tensor& seed) const;

 private:
  at::Tensor for_each_head(const at::Tensor& x) const;
  at::Tensor scores() const;
};

}  // namespace headwise::stand_in
