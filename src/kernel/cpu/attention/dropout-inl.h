// The dropout pattern of a tile.
#if defined(HEADWISE_KERNEL_ATTENTION_DROPOUT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_ATTENTION_DROPOUT_INL_H
#undef HEADWISE_KERNEL_ATTENTION_DROPOUT_INL_H
#else
#define HEADWISE_KERNEL_ATTENTION_DROPOUT_INL_H
#endif

#include <cstdint>

#include "kernel/cpu/attention/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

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
