// The emulator's side of src/kernel/cuda/primitives.h, which says what each of these does.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "emulator/emulator.h"

#define HEADWISE_DEVICE inline

namespace headwise::kernel::cuda {

namespace this_thread = emulator::this_thread;
using emulator::Fragment;
using this_thread::Access;
using this_thread::barrier;
using this_thread::in_all_lanes;
using this_thread::start_copy;
using this_thread::wait_for_copies;

inline int thread_index() { return this_thread::index(); }
inline std::uint32_t block_index() { return this_thread::block(); }

template <class Word>
Word opaque(Word value) {
  return value;
}

template <class T>
T from_lane(T value, int lane) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = this_thread::from_lane(bits, lane);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T load_global(const T* address) {
  T value;
  std::memcpy(&value, this_thread::global(address, sizeof(T), Access::Read), sizeof(T));
  return value;
}

template <class T>
void store_global(T* address, const T& value) {
  std::memcpy(this_thread::global(address, sizeof(T), Access::Write), &value, sizeof(T));
}

inline void add_atomically(float* address, float value) {
  *static_cast<float*>(this_thread::global(address, sizeof(float), Access::Atomic)) += value;
}

inline void add_atomically(float* address, float first, float second) {
  auto* sums = static_cast<float*>(this_thread::global(address, 2 * sizeof(float), Access::Atomic));
  sums[0] += first;
  sums[1] += second;
}

template <class T>
T load_shared(int offset) {
  T value;
  std::memcpy(&value, this_thread::shared(offset, sizeof(T)), sizeof(T));
  return value;
}

template <class T>
void store_shared(int offset, const T& value) {
  std::memcpy(this_thread::shared(offset, sizeof(T)), &value, sizeof(T));
}

template <bool kTransposed>
Fragment load_matrices(int offset) {
  return this_thread::load_matrices(kTransposed, offset);
}

template <Element kType>
void multiply_add(float* upper, float* lower, const Fragment& a, std::uint32_t b0,
                  std::uint32_t b1) {
  const emulator::Sums sums =
      this_thread::multiply_add(kType, {a, {b0, b1}, {upper[0], upper[1], lower[0], lower[1]}});
  std::copy_n(sums.begin(), 2, upper);
  std::copy_n(sums.begin() + 2, 2, lower);
}

template <Element kType>
std::uint32_t pack(float first, float second) {
  return emulator::narrow(kType, first) | std::uint32_t{emulator::narrow(kType, second)} << 16;
}

template <Element kType>
float widen(std::uint16_t bits) {
  return emulator::widen(kType, bits);
}

inline float power_of_two(float x) { return x < -126 ? 0 : std::exp2(x); }

template <class Kernel, class Arguments>
void launch(std::uint32_t blocks, void* stream, const Arguments& arguments) {
  constexpr bool kInGroups = requires { requires Kernel::kInGroups; };
  emulator::submit(
      {blocks, Kernel::kThreads, Kernel::kSharedBytes, [=] { Kernel::run(arguments); }, kInGroups},
      stream);
}

}  // namespace headwise::kernel::cuda
