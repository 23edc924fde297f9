// LibTorch's default generators: the CPU's, and that of the device in use.
#pragma once

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <random>

namespace headwise::ops {

inline void for_each_generator(at::Device device, const std::function<void(at::Generator&)>& use) {
  for (const at::Device where : {at::Device(at::kCPU), device}) {
    at::Generator generator = at::globalContext().defaultGenerator(where);
    const std::scoped_lock lock(generator.mutex());
    use(generator);
  }
}

/// The result puts the generators back as they are now, at the end of its scope.
[[nodiscard]] inline auto restoring_generators(at::Device device) {
  std::vector<at::Tensor> states;
  for_each_generator(device, [&](at::Generator& each) { states.push_back(each.get_state()); });
  return c10::make_scope_exit([=] {
    auto state = states.begin();
    for_each_generator(device, [&](at::Generator& each) { each.set_state(*state++); });
  });
}

/// Only the lower 32 bits of each part count.
inline void seed_generators(at::Device device, const std::vector<std::int64_t>& parts) {
  std::array<std::uint32_t, 2> mixed{};
  std::seed_seq(parts.begin(), parts.end()).generate(mixed.begin(), mixed.end());
  for_each_generator(device, [&](at::Generator& generator) {
    generator.set_current_seed(std::uint64_t{mixed[0]} << 32 | mixed[1]);
  });
}

}  // namespace headwise::ops
