// That the emulator is right and hostile, and what it counts of the kernel.
#include <gtest/gtest.h>

#include "cuda/device_case.h"

namespace headwise::kernel::test {
namespace {

namespace this_thread = emulator::this_thread;
using emulator::kLanes;

/// A layout in CuTe's terms: pairs of a size and a stride, with the fastest digit first.
int index_in(const std::vector<std::array<int, 2>>& layout, int coordinate) {
  int index = 0;
  for (const auto& [size, stride] : layout) {
    index += coordinate % size * stride;
    coordinate /= size;
  }
  return index;
}

// The layouts are those of CUTLASS 4.2's MMA_Traits<SM80_16x8x16_F16F16F16F16_TN>, and of its
// Copy_Traits for SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T, in numbers where those count bits.
TEST(Emulator, LaysOutFragmentsAsCuTeDoes) {
  emulator::Warp<emulator::MatrixRow> rows;
  for (int i = 0; i < 8 * kLanes; ++i) {
    rows[i / 8][i % 8] = i;
  }
  const auto loaded = [&](bool transposed, int i) {
    const int value = i / kLanes;
    const auto pair = emulator::load_matrices(transposed, rows)[i % kLanes][value / 2];
    return static_cast<int>(pair >> 16 * (value % 2) & 0xffff);
  };
  for (int i = 0; i < 8 * kLanes; ++i) {  // i = lane + 32 * value
    const auto a = emulator::place_in_a(i % kLanes, i / kLanes);
    EXPECT_EQ(a.row + 16 * a.column, index_in({{4, 32}, {8, 1}, {2, 16}, {2, 8}, {2, 128}}, i));
    EXPECT_EQ(loaded(false, i), index_in({{32, 2}, {2, 1}, {4, 64}}, i));
    EXPECT_EQ(loaded(true, i), index_in({{4, 16}, {8, 1}, {2, 8}, {4, 64}}, i));
  }
  for (int i = 0; i < 4 * kLanes; ++i) {
    const auto b = emulator::place_in_b(i % kLanes, i / kLanes);
    const auto c = emulator::place_in_c(i % kLanes, i / kLanes);
    EXPECT_EQ(b.column + 8 * b.row, index_in({{4, 16}, {8, 1}, {2, 8}, {2, 64}}, i));
    EXPECT_EQ(c.row + 16 * c.column, index_in({{4, 32}, {8, 1}, {2, 16}, {2, 8}}, i));
  }
}

TEST(Emulator, ConvertsEverySixteenBitNumber) {
  for (const Element type : {Element::BFloat16, Element::Float16}) {
    for (int i = 0; i < 1 << 16; ++i) {
      const auto bits = static_cast<std::uint16_t>(i);
      const double value = value_at({&bits, type}, 0, 0, 0, 0);
      ASSERT_TRUE(std::isnan(value) ? std::isnan(emulator::widen(type, bits))
                                    : emulator::widen(type, bits) == value &&
                                          emulator::narrow(type, value) == bits)
          << i;
    }
  }
}

std::string fault_of(const std::function<void()>& thread, int threads = 2 * kLanes) {
  try {
    emulator::submit({.blocks = 1, .threads = threads, .shared_bytes = 4096, .thread = thread},
                     nullptr);
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

TEST(Emulator, CatchesWhatAGpuWouldFaultOrHangOn) {
  device::Memory memory;
  const char* bytes = memory.filled<char>(64, 0);
  const auto expect_fault = [](const char* words, const std::function<void()>& thread) {
    EXPECT_NE(fault_of(thread).find(words), std::string::npos) << words;
  };
  expect_fault("global memory is out", [&] { this_thread::start_copy(0, bytes + 64, true); });
  expect_fault("global memory is misaligned", [&] { this_thread::start_copy(0, bytes + 8, true); });
  expect_fault("shared memory is out", [] { this_thread::load_matrices(false, 4096); });
  expect_fault("shared memory is misaligned", [] { this_thread::load_matrices(false, 8); });
  expect_fault("before its copies", [&] { this_thread::start_copy(0, bytes, true); });
  const auto barrier_below = [](int end) {
    return [end] { this_thread::index() < end ? this_thread::barrier() : void(); };
  };
  expect_fault("miss a barrier", barrier_below(kLanes));
  expect_fault("different instructions", barrier_below(1));
}

TEST(Emulator, CatchesThreadsThatWriteOneAddressWithoutAtomics) {
  using this_thread::Access;
  device::Memory memory;
  const float* sums = memory.filled(2 * kLanes, 0.0F);
  const auto fault_with = [&](int apart, Access of_first, Access of_others) {
    return fault_of([&] {
      const int i = this_thread::index();
      this_thread::global(sums + apart * i, sizeof(float), i == 0 ? of_first : of_others);
    });
  };
  EXPECT_EQ(fault_with(1, Access::Write, Access::Write), "");
  EXPECT_EQ(fault_with(0, Access::Atomic, Access::Atomic), "");
  EXPECT_TRUE(fault_with(0, Access::Write, Access::Write).ends_with("race to write global memory"));
  EXPECT_TRUE(
      fault_with(0, Access::Write, Access::Atomic).ends_with("race to write global memory"));
}

TEST(Emulator, ShowsACopyOnlyAfterItsWait) {
  device::Memory memory;
  const float* ones = memory.filled(4, 1.0F);
  EXPECT_EQ("", fault_of([&] {
              const int offset = 16 * this_thread::index();
              const auto* seen = static_cast<const float*>(this_thread::shared(offset, 4));
              for (int round = 0; round < 2; ++round) {
                this_thread::start_copy(offset, ones, true);
                this_thread::barrier();
                EXPECT_TRUE(std::isnan(*seen));
                this_thread::wait_for_copies();
                EXPECT_EQ(*seen, 1);
              }
            }));
}

TEST(Emulator, CatchesGroupsThatDoNotMultiplyAsOne) {
  device::Memory memory;
  const char* zeros = memory.filled<char>(16, 0);
  const auto fault_with = [&](bool publishes, int multiplying, bool waits) {
    return fault_of(
        [=] {
          const int i = this_thread::index();
          this_thread::start_copy(16 * i, zeros, true);
          this_thread::wait_for_copies();
          publishes ? this_thread::publish_shared() : void();
          this_thread::barrier();
          std::array<float, 16> sums{};
          if (i < multiplying) {
            this_thread::start_product({Element::Float16,
                                        32,
                                        sums.data(),
                                        &sums[8],
                                        true,
                                        emulator::Fragment{},
                                        {0, 0, 64, 512}});
            this_thread::end_products();
            this_thread::wait_for_products(waits ? 0 : 1);
          }
        },
        4 * kLanes);
  };
  EXPECT_EQ(fault_with(true, 4 * kLanes, true), "");
  EXPECT_TRUE(fault_with(false, 4 * kLanes, true).ends_with("were not published"));
  EXPECT_TRUE(fault_with(true, 3 * kLanes, true).ends_with("miss a product"));
  EXPECT_TRUE(fault_with(true, 4 * kLanes, false).ends_with("before its products have run"));
}

TEST(Emulator, CountsBankConflicts) {
  device::traffic() = {};
  fault_of([] { this_thread::load_matrices(false, 128 * (this_thread::index() % kLanes)); });
  EXPECT_EQ(device::traffic().bank_conflicts, 2 * 4 * 7);  // warps, matrices, and further rows
}

class EmulatedKernel : public testing::TestWithParam<int> {
 protected:
  static double bytes_read_forward(std::int64_t length,
                                   const std::function<void(Problem&)>& change) {
    Case c(0);
    c.p = {.queries = length, .keys = length, .key_width = 64, .value_width = 64, .reach_ahead = 0};
    c.draw_inputs();
    change(c.p);
    device::traffic() = {};
    DeviceCase(c, Element::BFloat16, GetParam()).forward();
    return static_cast<double>(device::traffic().bytes_read);
  }
};

TEST_P(EmulatedKernel, LoadsItsMatricesWithoutABankConflict) {
  for (const auto [width, keys] : {std::array{32, 64},
                                   {32, 256},
                                   {32, 257},
                                   {64, 64},
                                   {64, 256},
                                   {64, 257},
                                   {128, 64},
                                   {128, 65}}) {
    Case c(0);
    c.p = {.queries = 64, .keys = keys, .key_width = width, .value_width = width};
    c.draw_inputs();
    device::traffic() = {};
    DeviceCase(c, Element::BFloat16, GetParam()).run();
    EXPECT_TRUE(device::traffic().matrix_loads > 0 || GetParam() == cuda::kHopper);
    EXPECT_EQ(device::traffic().bank_conflicts, 0) << width << " x " << keys;
  }
}

TEST_P(EmulatedKernel, ReadsUnderAFifthOfTheCausalBytesWithAWindow) {
  const double share = bytes_read_forward(4096, [](Problem& p) { p.reach_back = 255; }) /
                       bytes_read_forward(4096, [](Problem& /*p*/) {});
  std::cout << "Window 256 at 4,096 tokens reads " << share << " of the causal call's bytes.\n";
  EXPECT_LT(share, 0.2);
}

TEST_P(EmulatedKernel, ReadsNoTileBetweenItsRanges) {
  constexpr std::int64_t kLength = 1024;
  const auto bytes_read = [](Range first, Range second) {
    Case c(0);
    c.p = {.queries = kLength, .keys = kLength, .key_width = 32, .value_width = 32};
    c.draw_inputs();
    std::vector<Range> ranges(2 * kLength);
    for (std::int64_t i = 0; i < kLength; ++i) {
      if (first.has(i) || second.has(i)) {
        ranges[2 * i] = first;
        ranges[2 * i + 1] = second;
      }
    }
    c.p.key_ranges = {ranges.data(), {.row = 2}, 2};
    device::traffic() = {};
    DeviceCase(c, Element::BFloat16, GetParam()).run();
    return device::traffic().bytes_read;
  };
  const auto side_by_side = static_cast<double>(bytes_read({0, 64}, {64, 128}));
  EXPECT_NEAR(static_cast<double>(bytes_read({0, 64}, {960, 1024})), side_by_side,
              side_by_side / 50);
}

TEST_P(EmulatedKernel, SkipsTheTilesOfOtherSegmentsAndOfPadding) {
  constexpr std::int64_t kLength = 512;
  const auto products = [](const std::function<void(Problem&)>& change) {
    bytes_read_forward(kLength, change);
    return device::traffic().products;
  };
  std::vector<std::int64_t> quarter(kLength);
  std::vector<std::uint8_t> in_last_quarter(kLength);
  for (std::int64_t i = 0; i < kLength; ++i) {
    quarter[i] = 4 * i / kLength;
    in_last_quarter[i] = quarter[i] == 3 ? 1 : 0;
  }
  const std::int64_t all = products([](Problem& p) { p.softcap = 1; });
  EXPECT_LT(products([&](Problem& p) { p.segments = p.query_segments = quarter.data(); }), all / 2);
  EXPECT_LT(products([&](Problem& p) { p.key_mask = in_last_quarter.data(); }), all / 8);
  const Input mask{in_last_quarter.data(), Element::Bool, {.column = 1}};
  EXPECT_LT(products([&](Problem& p) { p.mask = mask; }), all / 8);
}

INSTANTIATE_TEST_SUITE_P(For, EmulatedKernel, testing::ValuesIn(device::capabilities()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace headwise::kernel::test
