// Builders of `key_ranges` and `relative_bias` for the usual patterns. docs/patterns.md draws them.
// Ranges are int64 [B,H,L,R,2], where B and H are 1 unless an argument has them. Each function
// throws c10::Error for an argument that is out of range.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace headwise {

/// Causal attention in which each sequence's prefix also sees all of itself. `prefix_lengths` is
/// integer [B], or one number for all.
at::Tensor prefix_lm_ranges(std::int64_t length, const at::Tensor& prefix_lengths);

/// Token `i` sees token `j` if `abs(i - j) < window`, or either is one of the first
/// `global_tokens`.
at::Tensor window_ranges(std::int64_t length, std::int64_t window, std::int64_t global_tokens,
                         at::Device device = at::kCPU);

/// Each cell of an image, counted row by row, sees the `size` x `size` cells around it. `size` is
/// odd. At an edge the square moves inward, so that every cell sees as many.
at::Tensor neighbourhood_ranges(std::int64_t height, std::int64_t width, std::int64_t size,
                                at::Device device = at::kCPU);

/// The nodes of a tree are the queries, and the keys after the first `prefix`. Each sees that
/// prefix, its ancestors and itself. A parent is an earlier node, or -1 for none.
at::Tensor tree_ranges(at::IntArrayRef parents, std::int64_t prefix = 0,
                       at::Device device = at::kCPU);

/// Blocks of `block_size` queries and keys see one another where `blocks` is true. That is bool
/// [rows, columns], or 4-D with B and H before those. L is `rows * block_size`.
at::Tensor block_ranges(const at::Tensor& blocks, std::int64_t block_size);

/// The `relative_bias` of T5, [H, 2 * max_distance + 1], from its learned `weight` [buckets, H], to
/// which gradients flow. T5's encoder is `bidirectional`, and its decoder is not.
at::Tensor t5_relative_bias(const at::Tensor& weight, bool bidirectional,
                            std::int64_t max_distance = 128);

}  // namespace headwise
