// Working memory. Each thread keeps its own between calls, because fresh pages cost a fault
// each. Its size follows from the L2 cache and the head width, never from the length.
#pragma once

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <cstdint>
#include <new>

namespace headwise::kernel {

template <class T>
class Buffer {
 public:
  /// Aligned room for `count` values, which holds whatever was left there.
  T* reserve(std::int64_t count) {
    if (count > capacity_) {
      capacity_ = 0;
      data_ = hwy::AllocateAligned<T>(count);
      if (!data_) {
        throw std::bad_alloc();
      }
      capacity_ = count;
      std::fill_n(data_.get(), count, T{});
    }
    return data_.get();
  }

  T* filled(std::int64_t count, T value) {
    std::fill_n(reserve(count), count, value);
    return data_.get();
  }

 private:
  hwy::AlignedFreeUniquePtr<T[]> data_;
  std::int64_t capacity_ = 0;
};

struct Scratch {
  // One entry for each row of a panel.
  Buffer<float> position, slope, max, sum, delta;
  Buffer<std::uint32_t> dropout_code;
  // A panel's matrices, by rows or transposed.
  Buffer<float> q, q_transposed, out, grad_out, grad_out_transposed, grad_q;
  // A key block's matrices.
  Buffer<float> k, v, grad_k, grad_v;
  // A tile's matrices.
  Buffer<float> scores, grad_scores, softcap_slope;
  // The packed parts of a matrix product.
  Buffer<float> left, right, edge;

  static Scratch& of_this_thread() {
    thread_local Scratch scratch;
    return scratch;
  }
};

}  // namespace headwise::kernel
