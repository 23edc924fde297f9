#include "stand_in/memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <array>
#include <bit>
#include <cstring>
#include <mutex>
#include <set>

#include "stand_in/graph.h"
#include "stand_in/stand_in.h"

namespace headwise::stand_in {
namespace {

constexpr std::uintptr_t kUnmappedBit = std::uintptr_t{1} << 54;

struct Gauge {
  std::mutex mutex;
  c10::CachingAllocator::Stat bytes;
  c10::CachingAllocator::Stat reserved;
  std::shared_ptr<Pool> own_pool = std::make_shared<Pool>();
  std::set<std::shared_ptr<Pool>> pools;

  void reserve(Pool& pool, std::int64_t size) {
    size > pool.reserved ? reserved.increase(size - pool.reserved)
                         : reserved.decrease(pool.reserved - size);
    pool.reserved = size;
  }
};
std::array<Gauge, kDevices> gauges;

/// What a device pointer owns.
class Block {
 public:
  Block(c10::Storage host, at::Device device)
      : host_(std::move(host)),
        bytes_(host_.nbytes()),
        gauge_(gauges.at(device.index())),
        pool_(is_capturing() ? pool_of_capture() : gauge_.own_pool) {
    const std::scoped_lock lock(gauge_.mutex);
    gauge_.bytes.increase(bytes_);
    gauge_.pools.insert(pool_);
    pool_->used += bytes_;
    gauge_.reserve(*pool_, std::max(pool_->reserved, pool_->used));
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  ~Block() {
    if (!host_.unique() && !handed_on) {
      poison(host_);  // a graph still points here, and does not keep a tensor's values alive
    }
    const std::scoped_lock lock(gauge_.mutex);
    gauge_.bytes.decrease(bytes_);
    pool_->used -= bytes_;
  }

  const c10::Storage& host() const { return host_; }

  bool handed_on = false;  // to the block of a resized tensor

 private:
  c10::Storage host_;
  std::int64_t bytes_;
  Gauge& gauge_;
  std::shared_ptr<Pool> pool_;
};

Block& block_of(const at::Tensor& x) {
  return *static_cast<Block*>(x.storage().data_ptr().get_context());
}

at::DataPtr device_pointer(const c10::Storage& host, at::Device device) {
  return {std::bit_cast<void*>(std::bit_cast<std::uintptr_t>(host.data()) | kUnmappedBit),
          new Block(host, device), [](void* block) { delete static_cast<Block*>(block); }, device};
}

class Allocator : public c10::DeviceAllocator {
 public:
  at::DataPtr allocate(std::size_t bytes) override {
    const c10::Storage host({}, bytes, c10::GetCPUAllocator(), /*resizable=*/true);
    poison(host);
    return device_pointer(host, c10::impl::getDeviceGuardImpl(at::kCUDA)->getDevice());
  }
  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the stand-in has no copy-on-write memory");
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const std::scoped_lock lock(gauges.at(device).mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes.fill(gauges.at(device).bytes);
    stats.reserved_bytes.fill(gauges.at(device).reserved);
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    const std::scoped_lock lock(gauges.at(device).mutex);
    gauges.at(device).bytes.reset_peak();
    gauges.at(device).reserved.reset_peak();
  }
  /// A graph's pool is kept for as long as the graph or one of its tensors is.
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    for (Gauge& gauge : gauges) {
      const std::scoped_lock lock(gauge.mutex);
      for (const std::shared_ptr<Pool>& pool : gauge.pools) {
        if (pool == gauge.own_pool || pool.use_count() == 1) {
          gauge.reserve(*pool, pool->used);
        }
      }
    }
  }

  // Its streams never overlap.
  bool initialized() override { return true; }
  void recordStream(const at::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
};

Allocator allocator;
const c10::AllocatorRegisterer<at::kCUDA> kAllocatorRegistration(&allocator);

at::Tensor laid_out_like(const at::Tensor& x, c10::Storage storage, c10::DispatchKey key) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                               c10::DispatchKeySet(key), x.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  tensor._set_conj(x.is_conj());
  tensor._set_neg(x.is_neg());
  return tensor;
}

}  // namespace

at::Tensor on_host(const at::Tensor& x) {
  return laid_out_like(x, block_of(x).host(), c10::DispatchKey::CPU);
}

void* host_address(const void* address, std::size_t /*bytes*/) {
  const auto bits = std::bit_cast<std::uintptr_t>(address);
  return (bits & kUnmappedBit) != 0 ? std::bit_cast<void*>(bits ^ kUnmappedBit) : nullptr;
}

at::Tensor on_device(const at::Tensor& fresh, at::Device device) {
  const c10::Storage& host = fresh.storage();
  return laid_out_like(
      fresh, {{}, host.nbytes(), device_pointer(host, device), &allocator, /*resizable=*/true},
      c10::DispatchKey::CUDA);
}

void follow_resize(const at::Tensor& x, const at::Tensor& host) {
  if (host.storage().nbytes() != x.storage().nbytes()) {
    block_of(x).handed_on = true;
    x.storage().set_data_ptr_noswap(device_pointer(host.storage(), x.device()));
    x.storage().set_nbytes(host.storage().nbytes());
  }
  if (host.sizes() != x.sizes() || host.strides() != x.strides()) {
    x.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
  }
}

void poison(const c10::Storage& host, std::size_t first) {
  if (first < host.nbytes()) {
    std::memset(static_cast<char*>(host.mutable_data()) + first, 0xFF, host.nbytes() - first);
  }
}

}  // namespace headwise::stand_in
