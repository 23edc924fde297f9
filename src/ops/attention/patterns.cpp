#include "headwise/ops/attention/patterns.h"

#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include <cmath>

#include "kernel/range.h"

namespace headwise {
namespace {

void check_at_least(const char* function, const char* name, std::int64_t value,
                    std::int64_t least) {
  TORCH_CHECK(value >= least, "headwise::", function, ": ", name, " must be at least ", least,
              ", but is ", value);
}

/// [count,1].
at::Tensor column_of_indices(std::int64_t count, at::Device device) {
  return at::arange(count, at::device(device).dtype(at::kLong)).unsqueeze(1);
}

/// From two tensors that broadcast to [L,R], or to more dimensions, to [B,H,L,R,2].
at::Tensor as_ranges(const at::Tensor& begins, const at::Tensor& ends) {
  at::Tensor ranges = at::stack(at::broadcast_tensors({begins, ends}), -1);
  while (ranges.dim() < 5) {
    ranges = ranges.unsqueeze(0);
  }
  return ranges;
}

}  // namespace

at::Tensor prefix_lm_ranges(std::int64_t length, const at::Tensor& prefix_lengths) {
  check_at_least("prefix_lm_ranges", "length", length, 0);
  TORCH_CHECK(prefix_lengths.defined() && prefix_lengths.dim() <= 1 &&
                  at::isIntegralType(prefix_lengths.scalar_type(), /*includeBool=*/false),
              "headwise::prefix_lm_ranges: prefix_lengths must be integer [B], or one integer");
  const at::Tensor ends = at::maximum(column_of_indices(length, prefix_lengths.device()) + 1,
                                      prefix_lengths.reshape({-1, 1, 1, 1}));
  return as_ranges(ends.new_zeros({}), ends);
}

at::Tensor window_ranges(std::int64_t length, std::int64_t window, std::int64_t global_tokens,
                         at::Device device) {
  check_at_least("window_ranges", "length", length, 0);
  check_at_least("window_ranges", "window", window, 1);
  check_at_least("window_ranges", "global_tokens", global_tokens, 0);
  window = std::min(window, length);
  const at::Tensor i = column_of_indices(length, device);
  const at::Tensor of_global = at::where(i < global_tokens, length, global_tokens);
  return as_ranges(at::cat({at::zeros_like(i), i - window + 1}, 1),
                   at::cat({of_global, i + window}, 1))
      .clamp(0, length);
}

at::Tensor neighbourhood_ranges(std::int64_t height, std::int64_t width, std::int64_t size,
                                at::Device device) {
  TORCH_CHECK(size % 2 == 1 && size <= std::min(height, width),
              "headwise::neighbourhood_ranges: size must be odd, positive and within the image of ",
              height, " x ", width, ", but is ", size);
  const auto first = [&](std::int64_t side) {
    return (column_of_indices(side, device) - size / 2).clamp(0, side - size);
  };
  const at::Tensor corners = (first(height) * width + first(width).t()).view({-1, 1});
  const at::Tensor begins = corners + column_of_indices(size, device).t() * width;
  return as_ranges(begins, begins + size);
}

at::Tensor tree_ranges(at::IntArrayRef parents, std::int64_t prefix, at::Device device) {
  check_at_least("tree_ranges", "prefix", prefix, 0);
  std::vector<std::vector<kernel::Range>> paths;
  std::int64_t most = 1;
  for (const std::int64_t parent : parents) {
    const std::int64_t node = std::ssize(paths);
    TORCH_CHECK(parent >= -1 && parent < node, "headwise::tree_ranges: the parent of node ", node,
                " must be an earlier node or -1, but is ", parent);
    std::vector path = parent < 0 ? std::vector{kernel::Range{0, prefix}} : paths[parent];
    if (path.back().end != prefix + node) {
      path.push_back({prefix + node, prefix + node});
    }
    ++path.back().end;
    most = std::max(most, std::ssize(paths.emplace_back(std::move(path))));
  }
  const at::Tensor ranges = at::zeros({1, 1, std::ssize(paths), most, 2}, at::kLong);
  for (std::int64_t node = 0; node < std::ssize(paths); ++node) {
    std::ranges::copy(paths[node], static_cast<kernel::Range*>(ranges.data_ptr()) + node * most);
  }
  return ranges.to(device);
}

at::Tensor block_ranges(const at::Tensor& blocks, std::int64_t block_size) {
  check_at_least("block_ranges", "block_size", block_size, 1);
  TORCH_CHECK(blocks.defined() && blocks.scalar_type() == at::kBool &&
                  (blocks.dim() == 2 || blocks.dim() == 4),
              "headwise::block_ranges: blocks must be bool, and [rows, columns] or 4-D");
  // Each run of visible blocks lies between two edges. Those that a row lacks lie at its end.
  const std::int64_t columns = blocks.size(-1);
  const at::Tensor is_edge = at::constant_pad_nd(blocks, {1, 1}).diff();
  const at::Tensor places = column_of_indices(columns + 1, blocks.device()).flatten();
  const at::Tensor edges = std::get<0>(at::where(is_edge, places, columns).sort());
  const bool can_be_read =
      blocks.is_cpu() && !at::isTensorSubclassLike(blocks) && blocks.numel() > 0;
  const std::int64_t runs =
      (can_be_read ? is_edge.sum(-1).max().item<std::int64_t>() : columns + 1) / 2;
  const at::Tensor of_queries =
      (edges.narrow(-1, 0, 2 * runs) * block_size).repeat_interleave(block_size, -2);
  const at::Tensor ranges = of_queries.unflatten(-1, {runs, 2});
  return blocks.dim() == 2 ? ranges.unsqueeze(0).unsqueeze(0) : ranges;
}

at::Tensor t5_relative_bias(const at::Tensor& weight, bool bidirectional,
                            std::int64_t max_distance) {
  TORCH_CHECK(weight.defined() && weight.dim() == 2 && weight.is_floating_point(),
              "headwise::t5_relative_bias: weight must be float [buckets, H]");
  // Half of a side's buckets hold one distance each, and the others grow by a constant ratio.
  const std::int64_t side = weight.size(0) / (bidirectional ? 2 : 1);
  const std::int64_t exact = side / 2;
  check_at_least("t5_relative_bias", "the number of buckets", weight.size(0),
                 bidirectional ? 4 : 2);
  check_at_least("t5_relative_bias", "max_distance", max_distance, exact + 1);
  const at::Tensor ahead =
      column_of_indices(2 * max_distance + 1, weight.device()).flatten() - max_distance;
  const at::Tensor distance = bidirectional ? ahead.abs() : (-ahead).clamp_min(0);
  const double span = std::log(static_cast<double>(max_distance) / static_cast<double>(exact));
  const at::Tensor share = (distance.clamp_min(exact).to(at::kFloat) / exact).log() / span;
  const at::Tensor far = (exact + (share * (side - exact)).to(at::kLong)).clamp_max(side - 1);
  const at::Tensor buckets = at::where(distance < exact, distance, far);
  return weight.index_select(0, bidirectional ? buckets + (ahead > 0) * side : buckets).t();
}

}  // namespace headwise
