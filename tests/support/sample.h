// With HEADWISE_SAMPLE set to a number, a long sweep runs the quarter of its cases which that
// number picks. Without it, all run.
#pragma once

#include <cstdlib>
#include <random>
#include <ranges>

namespace headwise {

inline bool is_sampled(unsigned index) {
  const char* sample = std::getenv("HEADWISE_SAMPLE");
  // Four samples in a row cover every case.
  return sample == nullptr || *sample == '\0' ||
         (std::mt19937(index)() + std::strtoul(sample, nullptr, 10)) % 4 == 0;
}

inline auto sampled_seeds(unsigned count) {
  return std::views::iota(0U, count) | std::views::filter(is_sampled);
}

}  // namespace headwise
