// The array is read as a matrix with rows of a fixed length, which gets attention's own pattern.
#include "kernel/cpu/dropout/dropout.h"

#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu/dropout/dropout.cpp"
#include <hwy/foreach_target.h>  // includes this file again for each SIMD target

#include "kernel/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {
namespace {

/// The compiler vectorizes this loop, for each target in its own way.
void drop_in_row(const float* x, float* out, std::int64_t count, Dropout dropout,
                 std::uint32_t row_code, const std::uint32_t* column_codes) {
  const float kept_scale = dropout.kept_scale();
  for (std::int64_t i = 0; i < count; ++i) {
    out[i] = x[i] * (kept_scale * static_cast<float>(!dropout.drops(row_code, column_codes[i])));
  }
}

}  // namespace
}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headwise::kernel {

HWY_EXPORT(drop_in_row);

void drop_elements(const float* x, float* out, std::int64_t count, const Dropout& dropout,
                   const Workers& workers) {
  constexpr std::int64_t kColumns = 1 << 12;
  std::array<std::uint32_t, kColumns> column_codes{};
  for (std::int64_t column = 0; column < std::min(count, kColumns); ++column) {
    column_codes[column] = dropout.key_code(column);
  }
  workers.run(divide_up(count, kColumns), [&](std::int64_t row) {
    const Range range = nth_range(row, kColumns, count);
    HWY_DYNAMIC_DISPATCH(drop_in_row)(x + range.begin, out + range.begin, range.size(), dropout,
                                      dropout.row_code(row), column_codes.data());
  });
}

}  // namespace headwise::kernel
#endif
