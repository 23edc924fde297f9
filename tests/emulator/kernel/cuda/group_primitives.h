// The emulator's side of src/kernel/cuda/group_primitives.h, which says what each of these does.
#pragma once

#include "kernel/cuda/primitives.h"

namespace headwise::kernel::cuda {

using this_thread::end_products;
using this_thread::in_all_threads;
using this_thread::publish_shared;

inline void begin_products() {}

template <int kRunning>
void wait_for_products() {
  this_thread::wait_for_products(kRunning);
}

template <Element kType, int kColumns>
void start_product(float* upper, float* lower, const Fragment& a, const SharedMatrix& b) {
  this_thread::start_product({kType, kColumns, upper, lower, /*adds=*/true, a, b});
}

template <Element kType, int kColumns, bool kAdds>
void start_product_with_transpose(float* upper, float* lower, const SharedMatrix& a,
                                  const SharedMatrix& b) {
  this_thread::start_product({kType, kColumns, upper, lower, kAdds, a, b});
}

}  // namespace headwise::kernel::cuda
