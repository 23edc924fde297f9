#pragma once

#include <torch/detail/static.h>

#include <type_traits>

namespace headwise::detail {

/// The base of a module whose `forward` is overloaded, which LibTorch would take for one that
/// has none: `module(x)` would return void, and `torch::nn::Sequential` would refuse it.
/// `Sequential` calls the one overload that is not const, which is plain self-attention.
struct OverloadedForward {};

}  // namespace headwise::detail

template <class Module>
  requires std::is_base_of_v<headwise::detail::OverloadedForward, Module>
struct torch::detail::has_forward<Module> : std::true_type {};
