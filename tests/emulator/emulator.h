// Runs a CUDA kernel's source on a CPU, with a fiber for each thread. It does whatever a GPU may do
// to a kernel that is wrong: warps run in a seeded order and as far ahead as barriers allow, shared
// memory starts as NaN, a copy spoils its target at once but lands only at its wait, and so does a
// group's product run only then. Its
// threads take turns, so none could lose another's write; it refuses such a race instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <variant>

#include "emulator/instructions.h"

namespace headwise::emulator {

struct Launch {
  std::uint32_t blocks;
  int threads;
  int shared_bytes;
  std::function<void()> thread;
  bool in_groups = false;  // and so on compute capability 9.0, which has more shared memory
};

struct Traffic {
  std::int64_t bytes_read = 0;  // from global memory
  std::int64_t products = 0;    // of a warp, each of 16 x 16 x 8
  std::int64_t matrix_loads = 0;
  std::int64_t bank_conflicts = 0;  // of those loads
};

/// One thread's share of a wgmma. Where A is in shared memory, B is transposed.
struct GroupProduct {
  Element type;
  int columns;
  float* upper;
  float* lower;
  bool adds;
  std::variant<Fragment, SharedMatrix> a;
  SharedMatrix b;
};

/// The host's address for some bytes of global memory, or null if they are not the device's.
using Resolve = void* (*)(const void* address, std::size_t bytes);

/// Throws std::runtime_error where a GPU would refuse the launch, fault or hang.
void run(const Launch& launch, Resolve resolve, unsigned seed, Traffic& traffic);

/// Queues a launch on a stream. The program that links the emulator defines this.
void submit(const Launch& launch, void* stream);

/// For the thread that is running. kernel/cuda/primitives.h in this folder gives them their names.
namespace this_thread {

int index();
std::uint32_t block();
void barrier();
std::uint64_t from_lane(std::uint64_t bits, int lane);
bool in_all_lanes(bool holds);
Fragment load_matrices(bool transposed, int offset);
Sums multiply_add(Element type, const Factors& factors);

enum class Access : std::uint8_t { Read, Write, Atomic };
void* global(const void* address, std::size_t bytes, Access access);
void* shared(int offset, std::size_t bytes);
void start_copy(int offset, const void* source, bool read);
void wait_for_copies();

bool in_all_threads(bool holds);
void publish_shared();
void start_product(const GroupProduct& product);
void end_products();
void wait_for_products(int left_running);

}  // namespace this_thread
}  // namespace headwise::emulator
