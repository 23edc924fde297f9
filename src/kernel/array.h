// The caller's arrays, as pointers and 64-bit strides.
#pragma once

#include <cstdint>

namespace headwise::kernel {

enum class Element : std::uint8_t { Float32, BFloat16, Float16, Bool };

constexpr std::int64_t size_of(Element type) {
  if (type == Element::Float32) {
    return 4;
  }
  return type == Element::Bool ? 1 : 2;
}

/// Steps, in elements, along the four dimensions. Zero broadcasts.
struct Strides {
  std::int64_t batch = 0;
  std::int64_t head = 0;
  std::int64_t row = 0;
  std::int64_t column = 0;

  constexpr std::int64_t offset(std::int64_t b, std::int64_t h, std::int64_t i,
                                std::int64_t j) const {
    return b * batch + h * head + i * row + j * column;
  }
};

/// A 4-D array that the kernel reads. Null `data` means that it is absent.
struct Input {
  const void* data = nullptr;
  Element type = Element::Float32;
  Strides strides;

  constexpr explicit operator bool() const { return data != nullptr; }
  const void* at(std::int64_t b, std::int64_t h, std::int64_t i, std::int64_t j = 0) const {
    return static_cast<const char*>(data) + strides.offset(b, h, i, j) * size_of(type);
  }
};

/// A 4-D array that the kernel writes: always float32, with adjacent columns.
struct Output {
  float* data = nullptr;
  Strides strides;

  constexpr explicit operator bool() const { return data != nullptr; }
  float* at(std::int64_t b, std::int64_t h, std::int64_t i, std::int64_t j = 0) const {
    return data + strides.offset(b, h, i, j);
  }
};

}  // namespace headwise::kernel
