// Working memory. Each thread keeps its own between calls, because fresh pages cost a fault each.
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

}  // namespace headwise::kernel
