// Each primitive on a real GPU, against the function that the emulator uses for it.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "cuda/device.h"
#include "kernel/cuda/primitives.h"

namespace headwise::kernel::test {
namespace {

using emulator::kLanes;
using emulator::Warp;

struct Operands {
  alignas(16) Warp<emulator::MatrixRow> rows;
  Warp<int> lanes;
  Warp<emulator::Factors> factors;
  Warp<float> numbers;
};

struct Results {
  cuda::Fragment matrices;
  cuda::Fragment transposed;
  emulator::Sums sums;
  std::uint32_t packed;
  float widened;
  float power;
  float shuffled;
  bool all_vote;
  bool most_vote;
};

struct ProbeArguments {
  const Operands* operands;
  Results* results;
};

template <Element kType>
struct Probe {
  static constexpr int kThreads = kLanes;
  static constexpr int kBlocksAtOnce = 1;
  static constexpr int kSharedBytes = 16 * kLanes;

  static HEADWISE_DEVICE void run(const ProbeArguments& arguments) {
    using namespace cuda;
    const int lane = thread_index();
    const Operands& in = *arguments.operands;
    Results& out = arguments.results[lane];
    start_copy(16 * lane, &in.rows[lane], /*read=*/lane % 5 != 0);
    wait_for_copies();
    barrier();
    out.matrices = load_matrices<false>(16 * in.lanes[lane]);
    out.transposed = load_matrices<true>(16 * in.lanes[lane]);
    auto [a, b, c] = in.factors[lane];
    multiply_add<kType>(&c[0], &c[2], a, b[0], b[1]);
    out.sums = c;
    out.packed = pack<kType>(in.numbers[lane], in.numbers[lane] * 1e-6F);
    out.widened = widen<kType>(static_cast<std::uint16_t>(a[0]));
    out.power = power_of_two(in.numbers[lane]);
    out.shuffled = from_lane(in.numbers[lane], in.lanes[lane]);
    out.all_vote = in_all_lanes(lane < kLanes);
    out.most_vote = in_all_lanes(lane != 7);
  }
};

Operands draw_operands(Element type, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  const auto number = [&] { return emulator::narrow(type, normal(random)); };
  const auto pair = [&] { return number() | std::uint32_t{number()} << 16; };
  Operands in{};
  for (int lane = 0; lane < kLanes; ++lane) {
    std::ranges::generate(in.rows[lane], number);
    std::ranges::generate(in.factors[lane].a, pair);
    std::ranges::generate(in.factors[lane].b, pair);
    std::ranges::generate(in.factors[lane].c, [&] { return normal(random); });
    in.lanes[lane] = static_cast<int>(random() % kLanes);
    in.numbers[lane] = 10 * normal(random);
  }
  return in;
}

template <Element kType>
void compare_with_emulation(unsigned seed) {
  const Operands in = draw_operands(kType, seed);
  device::Memory memory;
  const ProbeArguments arguments{memory.copy_of(&in, 1), memory.filled(kLanes, Results{})};
  cuda::launch<Probe<kType>>(1, nullptr, arguments);
  const std::vector<Results> results = device::read<Results>(arguments.results, kLanes);

  Warp<emulator::MatrixRow> rows;
  std::ranges::transform(in.lanes, rows.begin(), [&](int row) {
    return row % 5 != 0 ? in.rows[row] : emulator::MatrixRow{};
  });
  for (int lane = 0; lane < kLanes; ++lane) {
    const Results& out = results[lane];
    const float number = in.numbers[lane];
    EXPECT_EQ(out.matrices, emulator::load_matrices(false, rows)[lane]);
    EXPECT_EQ(out.transposed, emulator::load_matrices(true, rows)[lane]);
    for (int i = 0; i < 4; ++i) {  // a GPU adds in its own order
      EXPECT_NEAR(out.sums[i], emulator::multiply_add(kType, in.factors)[lane][i], 2e-5);
    }
    EXPECT_EQ(out.packed & 0xffff, emulator::narrow(kType, number));
    EXPECT_EQ(out.packed >> 16, emulator::narrow(kType, number * 1e-6F));
    EXPECT_EQ(out.widened, emulator::widen(kType, in.factors[lane].a[0] & 0xffff));
    EXPECT_FLOAT_EQ(out.power, std::exp2(number));
    EXPECT_EQ(out.shuffled, in.numbers[in.lanes[lane]]);
    EXPECT_TRUE(out.all_vote && !out.most_vote);
  }
}

TEST(CudaPrimitives, MatchTheirEmulation) {
  if (device::capabilities().empty()) {
    GTEST_SKIP() << "no GPU";
  }
  for (unsigned seed = 0; seed < 10; ++seed) {
    compare_with_emulation<Element::BFloat16>(seed);
    compare_with_emulation<Element::Float16>(seed);
  }
}

}  // namespace
}  // namespace headwise::kernel::test
