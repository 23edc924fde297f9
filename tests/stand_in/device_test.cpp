// The stand-in is as strict as it claims, or the tests that pass on it would show nothing.
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "gpu/runtime.h"
#include "stand_in/stand_in.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

const at::Device kFirstGpu(at::kCUDA, 0);
const at::Device kSecondGpu(at::kCUDA, 1);

std::unique_ptr<gpu::Graph> captured(const std::function<void()>& work) {
  const c10::StreamGuard side(
      c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(kFirstGpu));
  std::unique_ptr<gpu::Graph> graph = gpu::new_graph();
  graph->capture(work);
  return graph;
}

at::Tensor halves(at::IntArrayRef sizes) { return at::randn(sizes).to(kFirstGpu, at::kHalf); }

TEST(StandIn, RefusesMixedDevices) {
  const at::Tensor x = at::ones({2}, kFirstGpu);
  EXPECT_TRUE(refuses([&] { x + at::ones({2}); }, {"same device", "cpu"}));
  EXPECT_TRUE(refuses([&] { x + x.to(kSecondGpu); }, {"same device", "cuda:1"}));
  EXPECT_TRUE(refuses([&] { at::cat({x, at::ones({2})}); }, {"same device"}));
  EXPECT_TRUE(refuses([&] { x.to(at::Device(at::kCUDA, 2)); }, {"invalid device"}));
  EXPECT_TRUE(holds(x + at::ones({}), {2, 2}));  // a number may come from the host
}

TEST(StandIn, HasMemoryThatTheHostCannotRead) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const at::Tensor x = at::ones({2}, kFirstGpu);
  EXPECT_DEATH(std::cerr << *x.const_data_ptr<float>(), "");
}

TEST(StandIn, PoisonsNewMemory) {
  EXPECT_TRUE(at::empty({5}, kFirstGpu).isnan().all().item<bool>());
  EXPECT_TRUE(holds(at::ones({1}, kFirstGpu).resize_({3}).isnan(), {0, 1, 1}));
}

TEST(StandIn, CountsOperationsHostReadsAndTransfers) {
  const at::Tensor x = at::ones({2, 2}, kFirstGpu);
  const auto counts = [](const std::function<void()>& work) {
    const stand_in::Counts found = stand_in::count(work);
    return std::vector{found.operations, found.host_reads, found.transfers};
  };
  using Expected = std::vector<std::int64_t>;
  EXPECT_EQ(counts([&] { (x.t() + at::empty_like(x)).unsqueeze(0); }), Expected({1, 0, 0}));
  EXPECT_EQ(counts([&] { x[0][0].item<float>(); }), Expected({1, 1, 0}));
  EXPECT_EQ(counts([&] { x.nonzero(); }), Expected({1, 1, 0}));
  EXPECT_EQ(counts([&] { x.cpu(); }), Expected({0, 1, 1}));
  EXPECT_EQ(counts([&] { at::ones({2}).to(kFirstGpu).to(kSecondGpu); }), Expected({0, 0, 2}));
}

TEST(StandIn, ReplaysDeviceOperationsWithTheHostValuesOfTheCapture) {
  const at::Tensor total = at::zeros({1}, kFirstGpu);
  const at::Tensor on_device = at::ones({}, kFirstGpu);
  const at::Tensor on_host = at::full({}, 10.0);
  const auto graph = captured([&] { total.add_(on_device * on_host); });
  EXPECT_TRUE(holds(total, {0}));
  graph->replay();
  on_device.fill_(2);
  on_host.fill_(1000);
  graph->replay();
  EXPECT_TRUE(holds(total, {30}));
}

TEST(StandIn, DrawsNewNumbersInEachReplay) {
  at::Tensor drawn;
  const auto graph = captured([&] { drawn = at::rand({8}, kFirstGpu); });
  torch::manual_seed(1);
  const at::Tensor expected = at::rand({8}, kFirstGpu);
  torch::manual_seed(1);
  graph->replay();
  EXPECT_TRUE(drawn.equal(expected));
  graph->replay();
  EXPECT_FALSE(drawn.equal(expected));
}

TEST(StandIn, RefusesToCaptureWhatWaitsForTheDevice) {
  const at::Tensor x = at::ones({2}, kFirstGpu);
  EXPECT_TRUE(refuses([&] { captured([&] { x.sum().item<float>(); }); }, {"a host read"}));
  EXPECT_TRUE(refuses([&] { captured([&] { x.index({x > 0}); }); }, {"a host read"}));
  EXPECT_TRUE(refuses([&] { captured([&] { x.cpu(); }); }, {"a transfer"}));
  EXPECT_TRUE(refuses([] { gpu::new_graph()->capture([] {}); }, {"non-default stream"}));
}

TEST(StandIn, HasFusedKernelsWithTheDemandsOfTheRealOnes) {
  const auto flash = [](const at::Tensor& x) {
    return [=] { at::_scaled_dot_product_flash_attention(x, x, x); };
  };
  EXPECT_TRUE(refuses(flash(halves({1, 1, 4, 8}).to(at::kFloat)), {"fp16 and bf16"}));
  EXPECT_TRUE(refuses(flash(halves({1, 1, 4, 16}).narrow(3, 1, 8)), {"misaligned"}));
  EXPECT_TRUE(refuses(flash(halves({65536, 1, 1, 8})), {"invalid configuration"}));
  const stand_in::CapabilityScope turing(stand_in::kTuring);
  EXPECT_TRUE(refuses(flash(halves({1, 1, 4, 8})), {"Ampere"}));
}

TEST(StandIn, HasFusedKernelsWithTheFaultsOfTheRealOnes) {
  const stand_in::CapabilityScope hopper(stand_in::kHopper);
  const at::Tensor x = halves({1, 3, 5, 8}).requires_grad_();
  const auto attend = [&](double scale) {
    return at::scaled_dot_product_attention(x, x, x, {}, 0, /*is_causal=*/true, scale);
  };
  EXPECT_TRUE(attend(-1).isnan().any().item<bool>());

  const at::Tensor gradient = halves({1, 5, 3, 8}).transpose(1, 2);
  const at::Tensor first = with_gradients(attend(1), gradient, {x})[1];
  EXPECT_FALSE(close(with_gradients(attend(1), gradient.contiguous(), {x})[1], first, 0.1));

  const at::Tensor keys = at::ones({1, 1, 64, 8}, x.options());
  const at::Tensor far = (-keys).requires_grad_();
  const at::Tensor out = at::scaled_dot_product_attention(far, keys, keys, {}, 0, false, 15);
  EXPECT_TRUE(with_gradients(out, keys, {far})[1].isnan().all().item<bool>());
}

}  // namespace
}  // namespace headwise::test
