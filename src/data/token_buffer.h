#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

namespace headwise::data {

/// A growing list of tokens in the narrowest type that holds them. It grows and widens in place,
/// so a large text is never in memory twice.
class TokenBuffer {
 public:
  /// All of `tokens` are below `vocabulary_size`.
  void append(std::span<const std::int64_t> tokens, std::int64_t vocabulary_size);
  /// Replaces each token `t` by `numbers[t]`.
  void renumber(const std::vector<std::int64_t>& numbers);
  std::int64_t size() const { return static_cast<std::int64_t>(size_); }

  /// Hands the memory to a tensor.
  at::Tensor finish() &&;

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  void reserve(std::size_t bytes);

  std::unique_ptr<void, Free> memory_;
  std::size_t capacity_bytes_ = 0;
  std::size_t size_ = 0;
  at::ScalarType type_ = at::kByte;
};

}  // namespace headwise::data
