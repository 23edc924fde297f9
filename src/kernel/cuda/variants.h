// Chooses the variant of each pass that suits a problem, from one family of GPUs' tables.
#pragma once

#include <stdexcept>

#include "kernel/cuda/backward.h"
#include "kernel/cuda/forward.h"
#include "kernel/cuda/range_tiles.h"

namespace headwise::kernel::cuda {

/// The fields of a `Variant` that only change its speed.
struct Shape {
  int warp_rows;
  int columns;
  int blocks;
  int warps = 4;
};

struct Shapes {
  int width;
  Options options;
  Shape forward;
  Shape query_gradients;
  Shape key_gradients;
};

/// For a backward pass in one launch, where a block holds all of a head's keys.
struct WholeHeadShape {
  int width;
  Shape shape;
};

/// A `Family` has `kInGroups`, and the arrays `kShapes` and `kWholeHeads`.
template <class Family>
class Variants {
 public:
  static void run(const Arguments& arguments, void* stream, bool is_forward) {
    if (arguments.problem.key_ranges) {
      launch_pass<MarkRangeTiles<Family>>(arguments, stream);
    }
    arguments.problem.q.type == Element::BFloat16
        ? run_in<Element::BFloat16>(arguments, stream, is_forward)
        : run_in<Element::Float16>(arguments, stream, is_forward);
  }

 private:
  static constexpr Variant variant_of(Element type, const Shapes& row, const Shape& shape,
                                      bool keeps_all_keys = false) {
    return {type,         row.width,   row.options,       shape.warp_rows, shape.columns,
            shape.blocks, shape.warps, Family::kInGroups, keeps_all_keys};
  }

  template <class Kernel>
  static void launch_pass(const Arguments& arguments, void* stream) {
    const std::int64_t blocks = Kernel::Blocks::count(arguments.problem);
    if (blocks > INT32_MAX) {
      throw std::runtime_error("headwise's CUDA kernel takes fewer than 2^31 blocks of rows");
    }
    launch<Kernel>(static_cast<std::uint32_t>(blocks), stream, arguments);
  }

  /// Runs the first of `kWholeHeads` that takes the problem, or else returns false.
  template <Element kType, Shapes kRow, std::size_t kIndex = 0>
  static bool run_whole_heads(const Arguments& arguments, void* stream) {
    if constexpr (kIndex == Family::kWholeHeads.size() || kRow.options == Options::All) {
      return false;
    } else {
      if constexpr (constexpr WholeHeadShape kOwn = Family::kWholeHeads[kIndex];
                    kOwn.width == kRow.width) {
        constexpr Variant kVariant = variant_of(kType, kRow, kOwn.shape, /*keeps_all_keys=*/true);
        if (arguments.problem.keys <= kVariant.block_rows() && !arguments.problem.key_ranges) {
          launch_pass<KeyGradients<kVariant>>(arguments, stream);
          return true;
        }
      }
      return run_whole_heads<kType, kRow, kIndex + 1>(arguments, stream);
    }
  }

  /// Runs the first of `kShapes` that takes the problem.
  template <Element kType, std::size_t kIndex = 0>
  static void run_in(const Arguments& arguments, void* stream, bool is_forward) {
    constexpr Shapes kRow = Family::kShapes[kIndex];
    if constexpr (kIndex + 1 < Family::kShapes.size()) {
      const Problem& p = arguments.problem;
      if (std::max(p.key_width, p.value_width) > kRow.width || options_of(p) != kRow.options) {
        return run_in<kType, kIndex + 1>(arguments, stream, is_forward);
      }
    }
    if (is_forward) {
      launch_pass<Forward<variant_of(kType, kRow, kRow.forward)>>(arguments, stream);
    } else if (!run_whole_heads<kType, kRow>(arguments, stream)) {
      launch_pass<QueryGradients<variant_of(kType, kRow, kRow.query_gradients)>>(arguments, stream);
      launch_pass<KeyGradients<variant_of(kType, kRow, kRow.key_gradients)>>(arguments, stream);
    }
  }
};

/// Defined in hopper.cu, which is built only if `HEADWISE_HOPPER` is defined.
void run_on_hopper(const Arguments& arguments, void* stream, bool is_forward);

}  // namespace headwise::kernel::cuda
