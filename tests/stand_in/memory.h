// Device memory is the host's, behind an address that the host cannot use: reading it there is a
// segmentation fault, as on a GPU.
#pragma once

#include <ATen/core/Tensor.h>

namespace headwise::stand_in {

/// As in LibTorch's allocator, freed memory stays reserved for its own pool until the cache is
/// emptied. Each device has one pool, and a capture has another.
struct Pool {
  std::int64_t used = 0;
  std::int64_t reserved = 0;
};

/// A CPU tensor over the memory of the device tensor `x`.
at::Tensor on_host(const at::Tensor& x);

/// The same for an address, or null if that is no device's.
void* host_address(const void* address, std::size_t bytes);

/// A tensor on `device` that takes over the memory of the CPU tensor `fresh`.
at::Tensor on_device(const at::Tensor& fresh, at::Device device);

/// Gives `x` the size and memory that an operator gave to `host`, which was `on_host(x)`.
void follow_resize(const at::Tensor& x, const at::Tensor& host);

/// Fills a CPU storage from the byte `first` on with bits that read as NaN, or -1.
void poison(const c10::Storage& host, std::size_t first = 0);

}  // namespace headwise::stand_in
