// The dropout pattern: a function of the seed and an element's index, so it is never stored.
//
// Each query row and each key gets a 32-bit code. A weight is kept when a short hash of the
// two codes, read as a signed number, reaches a threshold. Only that hash runs per element.
#pragma once

#include <cstdint>

namespace headwise::kernel {

struct Dropout {
  double rate = 0;  // in [0, 1)
  std::uint64_t seed = 0;

  // The per-element hash is x *= kFirstFactor; x ^= x >> kShift; x *= kSecondFactor.
  static constexpr std::uint32_t kFirstFactor = 0x21f0aaadU;
  static constexpr int kShift = 15;
  static constexpr std::uint32_t kSecondFactor = 0x735a2d97U;

  // A code is the high half of SplitMix64's output for the seed and a counter.
  static constexpr std::uint64_t kCounterStep = 0x9e3779b97f4a7c15ULL;
  static constexpr std::uint64_t kFirstCodeFactor = 0xbf58476d1ce4e5b9ULL;
  static constexpr std::uint64_t kSecondCodeFactor = 0x94d049bb133111ebULL;

  constexpr explicit operator bool() const { return rate > 0; }
  constexpr float kept_scale() const { return static_cast<float>(1 / (1 - rate)); }
  constexpr std::int32_t threshold() const {
    return static_cast<std::int32_t>(static_cast<std::int64_t>(rate * 0x1p32) + INT32_MIN);
  }

  /// `row` is the query's place in a dense [B,H,L] array.
  constexpr std::uint32_t row_code(std::int64_t row) const { return code(2 * row); }
  constexpr std::uint32_t key_code(std::int64_t key) const { return code(2 * key + 1); }

  static constexpr std::int32_t hash(std::uint32_t one_code, std::uint32_t other_code) {
    const std::uint32_t x = (one_code ^ other_code) * kFirstFactor;
    return static_cast<std::int32_t>((x ^ (x >> kShift)) * kSecondFactor);
  }
  constexpr bool drops(std::uint32_t one_code, std::uint32_t other_code) const {
    return hash(one_code, other_code) < threshold();
  }

 private:
  constexpr std::uint32_t code(std::int64_t counter) const {
    std::uint64_t x = seed + static_cast<std::uint64_t>(counter) * kCounterStep;
    x = (x ^ (x >> 30)) * kFirstCodeFactor;
    x = (x ^ (x >> 27)) * kSecondCodeFactor;
    return static_cast<std::uint32_t>(x >> 32);
  }
};

}  // namespace headwise::kernel
