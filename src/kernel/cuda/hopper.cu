// The kernel's variants for compute capability 9.0.
#include "kernel/cuda/variants.h"

namespace headwise::kernel::cuda {
namespace {

struct Hopper {
  static constexpr bool kInGroups = true;
  /// The fastest on an H100, by benchmarks/tile_shapes.cu.
  static constexpr std::array kShapes{
      Shapes{32, Options::Plain, {16, 64, 4}, {16, 64, 4}, {16, 64, 3}},
      Shapes{32, Options::Dropout, {16, 64, 4}, {16, 64, 4}, {16, 64, 3}},
      Shapes{32, Options::All, {16, 64, 4}, {16, 64, 3}, {16, 64, 2}},
      Shapes{64, Options::Plain, {16, 64, 4}, {16, 64, 4}, {16, 64, 3}},
      Shapes{64, Options::Dropout, {16, 64, 4}, {16, 64, 4}, {16, 64, 3}},
      Shapes{64, Options::All, {16, 64, 3}, {16, 32, 3}, {16, 64, 2}},
      Shapes{128, Options::Plain, {32, 64, 2}, {16, 32, 3}, {16, 64, 2}},
      Shapes{128, Options::Dropout, {16, 64, 2}, {16, 64, 2}, {16, 64, 2}},
      Shapes{128, Options::All, {16, 64, 2}, {16, 32, 2}, {16, 32, 2}},
  };
  static constexpr std::array kWholeHeads{WholeHeadShape{32, {16, 64, 3}},
                                          WholeHeadShape{64, {16, 64, 2}},
                                          WholeHeadShape{128, {16, 32, 2}}};
};

}  // namespace

void run_on_hopper(const Arguments& arguments, void* stream, bool is_forward) {
  Variants<Hopper>::run(arguments, stream, is_forward);
}

}  // namespace headwise::kernel::cuda
