// Dropout on a warp's tiles of weights, with the pattern of kernel/dropout.h.
#pragma once

#include "kernel/cuda/scores.h"

namespace headwise::kernel::cuda {

/// Holds the seed and the codes of a lane's rows, which serve every tile of a pass.
template <Variant kVariant, Side kSide>
class WarpDropout {
 public:
  HEADWISE_DEVICE WarpDropout(const Arguments& arguments, const Block<kVariant, kSide>& block)
      : p_(arguments.problem), b_(block.b) {
    if (is_on()) {
      pattern_ = {p_.dropout.rate, static_cast<std::uint64_t>(load_global(arguments.seed))};
      unrolled<Matrix::kLaneRows>([&](int r) {
        row_codes_[r] = code_of(kSide, block.h, block.warp_rows.begin + row_of(r));
      });
    }
  }

  /// What the weights that are kept are multiplied by.
  HEADWISE_DEVICE float kept_scale() const {
    return kVariant.options == Options::Plain ? 1 : p_.dropout.kept_scale();
  }

  /// Calls `body(r, c, is_dropped)` for each of the lane's elements of `tile`.
  template <class Body>
  HEADWISE_DEVICE void for_each(const ScoreTile<kVariant, kSide>& tile, const Body& body) const {
    constexpr Side kColumns = kSide == Side::Keys ? Side::Queries : Side::Keys;
    if (!is_on()) {
      unrolled<Matrix::kLaneColumns>(
          [&](int c) { unrolled<Matrix::kLaneRows>([&](int r) { body(r, c, false); }); });
      return;
    }
    unrolled<Matrix::kLaneColumns>([&](int c) {
      // A code is dear, so each column's is worked out by one lane for all.
      const int first = 4 * c / kLanes * kLanes;
      const std::uint32_t code =
          from_lane(code_of(kColumns, tile.head(), tile.first_column() + (first + lane())),
                    column_of(c) - first);
      unrolled<Matrix::kLaneRows>([&](int r) { body(r, c, pattern_.drops(row_codes_[r], code)); });
    });
  }

 private:
  using Matrix = WarpMatrix<kVariant.warp_rows, kVariant.columns>;

  HEADWISE_DEVICE bool is_on() const {
    return kVariant.options == Options::Dropout || (kVariant.takes_all() && p_.dropout);
  }

  HEADWISE_DEVICE std::uint32_t code_of(Side side, std::int64_t h, std::int64_t index) const {
    return side == Side::Keys ? pattern_.key_code(index)
                              : pattern_.row_code(p_.row_index(b_, h, index));
  }

  const Problem& p_;
  std::int64_t b_;
  Dropout pattern_;
  std::uint32_t row_codes_[Matrix::kLaneRows]{};
};

}  // namespace headwise::kernel::cuda
