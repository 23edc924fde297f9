// Dropout on a warp's tiles of weights, with the pattern of kernel/dropout.h.
#pragma once

#include "kernel/cuda/scores.h"

namespace headwise::kernel::cuda {

/// Holds the seed and the codes of a lane's rows, which serve every tile of a pass.
template <Variant kVariant, Side kSide>
class WarpDropout {
 public:
  HEADWISE_DEVICE WarpDropout(const Arguments& arguments, const Block<kVariant, kSide>& block)
      : p_(arguments.problem) {
    if (is_on()) {
      pattern_ = {p_.dropout.rate, static_cast<std::uint64_t>(load_global(arguments.seed))};
      threshold_ = opaque(pattern_.threshold());
      unrolled<Matrix::kLaneRows>([&](int r) {
        const int row = block.warp_rows.begin + row_of(r);
        row_codes_[r] =
            opaque(kSide == Side::Keys ? pattern_.key_code(row)
                                       : query_code(p_.row_index(block.b, block.h, row)));
      });
    }
  }

  HEADWISE_DEVICE bool is_on() const {
    return kVariant.options == Options::Dropout || (kVariant.takes_all() && p_.dropout);
  }

  /// What the weights that are kept are multiplied by.
  HEADWISE_DEVICE float kept_scale() const {
    return kVariant.options == Options::Plain ? 1 : p_.dropout.kept_scale();
  }

  HEADWISE_DEVICE std::uint32_t query_code(std::int64_t index) const {
    return pattern_.row_code(index);
  }

  /// The code of the lane's column `c`, where those are keys. A code is dear, so each is worked out
  /// by one lane for all.
  HEADWISE_DEVICE std::uint32_t key_code(int first_key, int c) const {
    const int first = 4 * c / kLanes * kLanes;
    const auto key = static_cast<std::uint32_t>(first_key + lane());
    return from_lane(pattern_.key_code(std::int64_t{key} + first), column_of(c) - first);
  }

  /// `weight`, or 0 if it is dropped.
  HEADWISE_DEVICE float kept(float weight, int r, std::uint32_t column_code) const {
    return Dropout::hash(row_codes_[r], column_code) < threshold_ ? 0 : weight;
  }

 private:
  using Matrix = WarpMatrix<kVariant.warp_rows, kVariant.columns>;

  const Problem& p_;
  Dropout pattern_;
  int threshold_ = 0;
  std::uint32_t row_codes_[Matrix::kLaneRows]{};
};

}  // namespace headwise::kernel::cuda
