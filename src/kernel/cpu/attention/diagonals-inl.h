// `relative_bias` on a tile. It is constant along a diagonal, so the line of each key is the last
// key's line shifted, and all of them are stretches of one short array.
#if defined(HEADWISE_KERNEL_DIAGONALS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_DIAGONALS_INL_H
#undef HEADWISE_KERNEL_DIAGONALS_INL_H
#else
#define HEADWISE_KERNEL_DIAGONALS_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "kernel/cpu/attention/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

class Diagonals {
 public:
  Diagonals(const Panel& panel, const Tile& tile, Scratch& scratch)
      : panel_(panel),
        tile_(tile),
        group_(panel.problem().group_size()),
        size_(padded(tile.rows.size()) + (tile.keys.size() - 1) * group_),
        values_(scratch.diagonals.reserve(size_)) {}

  HWY_NOINLINE void add_bias_to(Matrix scores) const {
    const float* table = panel_.problem().relative_bias.table;
    for_each([&](float& value, std::int64_t entry) { value = table[entry]; });
    for (std::int64_t key = 0; key < tile_.keys.size(); ++key) {
      for (std::int64_t lane = 0; lane < scores.stride; lane += kLanes) {
        store(hn::Add(load(scores[key] + lane), load(line(key) + lane)), scores[key] + lane);
      }
    }
  }

  /// `sums` has the table's shape.
  HWY_NOINLINE void add_gradient_to(double* sums, MatrixView grad_scores) const {
    std::fill_n(values_, size_, 0.0F);
    // Keys a vector apart go together, since a load must wait for a store that it half overlaps.
    for (std::int64_t first = 0; first < kLanes; ++first) {
      for (std::int64_t key = first; key < tile_.keys.size(); key += kLanes) {
        for_each_vector(tile_.rows.size(), [&](std::int64_t lane, std::int64_t count) HWY_ATTR {
          add_first(load(grad_scores[key] + lane), line(key) + lane, count);
        });
      }
    }
    for_each([&](float value, std::int64_t entry) { sums[entry] += value; });
  }

 private:
  float* line(std::int64_t key) const { return values_ + (tile_.keys.size() - 1 - key) * group_; }

  /// Calls `visit(value, entry)`, with the place in the table that each value stands for.
  template <class Visit>
  HWY_INLINE void for_each(const Visit& visit) const {
    const RelativeBias& bias = panel_.problem().relative_bias;
    for (std::int64_t first = 0; first < std::min(group_, size_); ++first) {
      const std::int64_t row = tile_.rows.begin + first;
      const std::int64_t head = panel_.head(row);
      std::int64_t ahead = tile_.keys.end - 1 - panel_.query(row);
      for (std::int64_t i = first; i < size_; i += group_) {
        visit(values_[i], bias.entry(head, ahead--));
      }
    }
  }

  const Panel& panel_;
  Tile tile_;
  std::int64_t group_;
  std::int64_t size_;
  float* values_;
};

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
