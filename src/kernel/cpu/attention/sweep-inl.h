// The walk over a panel's visible tiles, and the dropout pattern of each.
#if defined(HEADWISE_KERNEL_SWEEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_SWEEP_INL_H
#undef HEADWISE_KERNEL_SWEEP_INL_H
#else
#define HEADWISE_KERNEL_SWEEP_INL_H
#endif

#include <algorithm>
#include <cstdint>
#include <optional>

#include "kernel/cpu/attention/operands-inl.h"
#include "kernel/cpu/attention/range_tiles.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

/// Calls `visit(tile)` for the visible part of `rows` x `keys`. Where one half of the rows
/// sees much less than the other, as on a causal diagonal, the halves go separately.
template <class Visit>
void visit_visible(const Panel& panel, const RangeTiles& ranges, Range rows, Range keys,
                   const Visit& visit) {
  constexpr std::int64_t kLeastRows = std::max(kLanes, kLeastTileRows);
  const auto seen = [&](Range by, Range among) { return ranges.trim(by, panel.trim(by, among)); };
  const Tile tile{rows, seen(rows, keys)};
  if (tile.keys.empty()) {
    return;
  }
  if (rows.size() > kLeastRows) {
    const Range upper{rows.begin, rows.begin + round_up(rows.size() / 2, kLeastRows)};
    const Range lower{upper.end, rows.end};
    const std::int64_t needed =
        upper.size() * seen(upper, tile.keys).size() + lower.size() * seen(lower, tile.keys).size();
    if (8 * needed < 7 * rows.size() * tile.keys.size()) {
      visit_visible(panel, ranges, upper, tile.keys, visit);
      visit_visible(panel, ranges, lower, tile.keys, visit);
      return;
    }
  }
  if (!panel.problem().mask || panel.under_mask(tile) != Visibility::Hidden) {
    visit(tile);
  }
}

/// Calls `visit(tile, k, v)` for each visible tile of the panel within one block of `keys`.
/// K and V are read only if there is such a tile; the result says whether there was.
template <class Visit>
bool sweep_block(const Panel& panel, const RangeTiles& ranges, Range keys, Scratch& scratch,
                 const Visit& visit) {
  const Problem& problem = panel.problem();
  std::optional<BlockRows> k;
  std::optional<BlockRows> v;
  for (std::int64_t index = 0; index * kTileRows < panel.size(); ++index) {
    const Range rows = nth_range(index, kTileRows, panel.size());
    visit_visible(panel, ranges, rows, keys, [&](const Tile& tile) HWY_ATTR {
      if (!k || !v) {
        k.emplace(panel, problem.k, problem.key_width, keys, scratch.k, scratch.k_pairs);
        v.emplace(panel, problem.v, problem.value_width, keys, scratch.v, scratch.v_pairs);
      }
      visit(tile, *k, *v);
    });
  }
  return k.has_value();
}

/// Zeroes those of a vector of `values` that dropout.h drops, for one key and a row in each lane.
HWY_INLINE void zero_dropped(const std::uint32_t* row_codes, std::uint32_t key_code,
                             std::int32_t threshold, float* values) {
  auto x = hn::Xor(hn::LoadU(kWords, row_codes), hn::Set(kWords, key_code));
  x = hn::Mul(x, hn::Set(kWords, Dropout::kFirstFactor));
  x = hn::Xor(x, hn::ShiftRight<Dropout::kShift>(x));
  x = hn::Mul(x, hn::Set(kWords, Dropout::kSecondFactor));
  const auto dropped = hn::Lt(hn::BitCast(kInts, x), hn::Set(kInts, threshold));
  store(hn::IfThenZeroElse(hn::RebindMask(kFloats, dropped), load(values)), values);
}

/// The pattern that dropout.h defines, for the rows of one panel.
class DropoutPattern {
 public:
  DropoutPattern(const Panel& panel, Scratch& scratch)
      : dropout_(panel.problem().dropout),
        row_codes_(scratch.dropout_code.reserve(padded(panel.size()))) {
    for (std::int64_t row = 0; dropout_ && row < panel.size(); ++row) {
      row_codes_[row] = dropout_.row_code(panel.row_index(row));
    }
  }

  /// Zeroes the dropped elements of one of the tile's matrices.
  void apply(const Tile& tile, Matrix matrix) const {
    if (!dropout_) {
      return;
    }
    const std::int32_t threshold = dropout_.threshold();
    const std::uint32_t* row_codes = row_codes_ + tile.rows.begin;
    for (std::int64_t key = 0; key < tile.keys.size(); ++key) {
      const std::uint32_t key_code = dropout_.key_code(tile.keys.begin + key);
      for (std::int64_t lane = 0; lane < matrix.stride; lane += kLanes) {
        zero_dropped(row_codes + lane, key_code, threshold, matrix[key] + lane);
      }
    }
  }

 private:
  Dropout dropout_;
  std::uint32_t* row_codes_;
};

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
