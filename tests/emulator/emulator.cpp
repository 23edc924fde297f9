#include "emulator/emulator.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <exception>
#include <numeric>
#include <random>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "emulator/fiber.h"

namespace headwise::emulator {
namespace {

constexpr int kCopyBytes = 16;
constexpr int kGroupThreads = 4 * kLanes;
constexpr int kMostSharedBytes = 99 << 10;  // of the smallest GPU with compute capability 8
constexpr int kMostSharedBytesOnHopper = 227 << 10;
constexpr int kPoison = 0xff;  // NaN in every floating-point type

void require(bool holds, const char* fault) {
  if (!holds) {
    throw std::runtime_error(std::string("emulated CUDA error: ") + fault);
  }
}

/// Why a thread has paused.
enum class Stop : std::uint8_t {
  End,
  Barrier,
  BlockVote,
  Shuffle,
  Vote,
  Load,
  LoadTransposed,
  Product,
  GroupProduct
};

struct Copy {
  int offset;
  const void* source;  // null for zeros
};

/// What a thread has started and not yet finished.
struct Pending {
  std::vector<Copy> copies;
  bool has_unpublished_copies = false;
  std::vector<GroupProduct> products;
  std::vector<std::size_t> batch_ends;  // in `products`
  std::size_t finished = 0;             // the same
  std::int64_t products_so_far = 0;
  bool vote = false;
};

/// The operands and the results of the instructions that a warp executes as one.
struct Registers {
  Warp<std::uint64_t> values;
  Warp<int> places;  // lanes or offsets
  Warp<Factors> factors;
  Element type;

  Warp<std::uint64_t> results;
  Warp<Fragment> fragments;
  Warp<Sums> sums;
};

class Multiprocessor {
 public:
  Multiprocessor(const Launch& launch, Resolve resolver, unsigned seed, Traffic& counts)
      : resolve(resolver),
        traffic(counts),
        pending(launch.threads),
        memory_(launch.shared_bytes),
        stops_(launch.threads),
        random_(seed) {
    for (int i = 0; i < launch.threads; ++i) {
      fibers_.emplace_back([this, &launch] { run_threads(launch); });
    }
  }

  void run_block(std::uint32_t index) {
    block = index;
    std::ranges::fill(memory_, kPoison);
    std::vector<int> warps(fibers_.size() / kLanes);
    std::iota(warps.begin(), warps.end(), 0);
    do {
      std::ranges::shuffle(warps, random_);
      for (const int warp : warps) {
        run_to_barrier_or_end(warp);
      }
      all_vote = std::ranges::all_of(pending, &Pending::vote);
      require(std::ranges::count(stops_, stops_[0]) == std::ssize(stops_),
              "some threads of a block miss a barrier");
      for (std::size_t i = 0; i < pending.size(); i += kLanes) {
        require(pending[i].products_so_far == pending[i - i % kGroupThreads].products_so_far,
                "some warps of a group miss a product");
      }
    } while (stops_[0] != Stop::End);
  }

  void pause(Stop stop) {
    stops_[thread] = stop;
    fibers_[thread].pause();
  }

  char* shared(int offset, std::size_t bytes) {
    require(offset >= 0 && offset + bytes <= memory_.size(), "shared memory is out of bounds");
    require(offset % bytes == 0, "shared memory is misaligned");
    return &memory_[offset];
  }

  /// Within one launch, a word of global memory has one writer, or else only atomic ones.
  void note_write(std::uintptr_t address, std::size_t bytes, bool is_atomic) {
    const std::int64_t writer = is_atomic ? -1 : block * std::ssize(fibers_) + thread;
    for (std::uintptr_t word = address; word < address + bytes; word += sizeof(float)) {
      require(writers_.try_emplace(word, writer).first->second == writer,
              "two threads race to write global memory");
    }
  }

  Resolve resolve;
  Traffic& traffic;
  std::uint32_t block = 0;
  int thread = 0;
  bool all_vote = false;         // at the last barrier
  Registers registers{};         // of the one warp that is running
  std::vector<Pending> pending;  // of each thread

 private:
  /// One fiber serves the same thread of every block.
  [[noreturn]] void run_threads(const Launch& launch) {
    while (true) {
      try {
        launch.thread();
        require(pending[thread].copies.empty(), "a thread ends before its copies have landed");
        require(pending[thread].products.empty(), "a thread ends before its products have run");
      } catch (...) {
        fault_ = std::current_exception();
      }
      pause(Stop::End);
    }
  }

  void run_to_barrier_or_end(int warp) {
    const int first = warp * kLanes;
    do {
      for (thread = first; thread < first + kLanes; ++thread) {
        fibers_[thread].resume();
        if (fault_) {
          std::rethrow_exception(fault_);
        }
        require(stops_[thread] == stops_[first], "a warp's lanes are at different instructions");
      }
    } while (execute(stops_[first]));
  }

  bool execute(Stop instruction) {
    Registers& r = registers;
    if (instruction == Stop::Shuffle) {
      std::ranges::transform(r.places, r.results.begin(),
                             [&](int lane) { return r.values.at(lane); });
    } else if (instruction == Stop::Vote) {
      r.results.fill(std::ranges::min(r.values));
    } else if (instruction == Stop::Product) {
      r.sums = multiply_add(r.type, r.factors);
      ++traffic.products;
    } else if (instruction == Stop::GroupProduct) {
      run_group_product(&pending[thread - kLanes]);
    } else if (instruction == Stop::Load || instruction == Stop::LoadTransposed) {
      Warp<MatrixRow> rows;
      for (int lane = 0; lane < kLanes; ++lane) {
        std::memcpy(rows[lane].data(), shared(r.places[lane], sizeof(MatrixRow)),
                    sizeof(MatrixRow));
      }
      r.fragments = load_matrices(instruction == Stop::LoadTransposed, rows);
      ++traffic.matrix_loads;
      traffic.bank_conflicts += bank_conflicts(r.places);
    }
    return instruction > Stop::BlockVote;
  }

  /// Runs the next product of a warp's `lanes`.
  void run_group_product(const Pending* lanes) {
    require(std::ranges::none_of(pending, &Pending::has_unpublished_copies),
            "a group's product may miss copies that were not published");
    const auto own = [&](int lane) -> const auto& {
      return lanes[lane].products[lanes[lane].finished];
    };
    const GroupProduct& product = own(0);
    const auto* shared_a = std::get_if<SharedMatrix>(&product.a);
    const auto element = [&](const SharedMatrix& x, int row, int column) -> std::uint32_t {
      std::uint16_t bits = 0;
      std::memcpy(&bits, shared(offset_in(x, row, column), sizeof(bits)), sizeof(bits));
      return bits;
    };
    const int first_row = 16 * static_cast<int>((lanes - pending.data()) % kGroupThreads / kLanes);
    Warp<Factors> factors{};
    for (int lane = 0; lane < kLanes; ++lane) {
      factors[lane].a = shared_a != nullptr ? Fragment{} : std::get<Fragment>(own(lane).a);
      for (int value = 0; shared_a != nullptr && value < 8; ++value) {
        const auto [row, column] = place_in_a(lane, value);
        factors[lane].a[value / 2] |= element(*shared_a, first_row + row, column) << value % 2 * 16;
      }
    }
    for (int n = 0; n < product.columns / 8; ++n, ++traffic.products) {
      const auto sum = [&](int lane, int i) -> float& {
        // Under UBSan, g++ 12 miscompiles a subscript of the conditional itself.
        float* row = i < 2 ? own(lane).upper : own(lane).lower;
        return row[2 * n + i % 2];
      };
      for (int lane = 0; lane < kLanes; ++lane) {
        factors[lane].b = {};
        for (int i = 0; i < 4; ++i) {
          const auto [depth, column] = place_in_b(lane, i);
          factors[lane].b[i / 2] |=
              (shared_a != nullptr ? element(product.b, 8 * n + column, depth)
                                   : element(product.b, depth, 8 * n + column))
              << i % 2 * 16;
          factors[lane].c[i] = product.adds ? sum(lane, i) : 0;
        }
      }
      const Warp<Sums> sums = multiply_add(product.type, factors);
      for (int i = 0; i < 4 * kLanes; ++i) {
        sum(i / 4, i % 4) = sums[i / 4][i % 4];
      }
    }
  }

  std::vector<char> memory_;
  std::vector<Fiber> fibers_;
  std::vector<Stop> stops_;
  std::unordered_map<std::uintptr_t, std::int64_t> writers_;
  std::mt19937 random_;
  std::exception_ptr fault_;
};

thread_local Multiprocessor* running = nullptr;

int lane() { return running->thread % kLanes; }

Pending& own() { return running->pending[running->thread]; }

}  // namespace

void run(const Launch& launch, Resolve resolve, unsigned seed, Traffic& traffic) {
  require(
      launch.blocks > 0 && launch.threads % kLanes == 0 && launch.threads <= 1024 &&
          launch.shared_bytes <= (launch.in_groups ? kMostSharedBytesOnHopper : kMostSharedBytes),
      "the launch's configuration is invalid");
  Multiprocessor multiprocessor(launch, resolve, seed, traffic);
  running = &multiprocessor;
  for (std::uint32_t i = 0; i < launch.blocks; ++i) {
    multiprocessor.run_block(seed % 2 == 0 ? i : launch.blocks - 1 - i);
  }
  running = nullptr;
}

int this_thread::index() { return running->thread; }

std::uint32_t this_thread::block() { return running->block; }

void this_thread::barrier() { running->pause(Stop::Barrier); }

std::uint64_t this_thread::from_lane(std::uint64_t bits, int lane) {
  running->registers.values[emulator::lane()] = bits;
  running->registers.places[emulator::lane()] = lane;
  running->pause(Stop::Shuffle);
  return running->registers.results[emulator::lane()];
}

bool this_thread::in_all_lanes(bool holds) {
  running->registers.values[lane()] = holds ? 1 : 0;
  running->pause(Stop::Vote);
  return running->registers.results[lane()] != 0;
}

Fragment this_thread::load_matrices(bool transposed, int offset) {
  running->registers.places[lane()] = offset;
  running->pause(transposed ? Stop::LoadTransposed : Stop::Load);
  return running->registers.fragments[lane()];
}

Sums this_thread::multiply_add(Element type, const Factors& factors) {
  running->registers.type = type;
  running->registers.factors[lane()] = factors;
  running->pause(Stop::Product);
  return running->registers.sums[lane()];
}

void* this_thread::global(const void* address, std::size_t bytes, Access access) {
  void* host = running->resolve(address, bytes);
  require(host != nullptr, "global memory is out of bounds");
  require(std::bit_cast<std::uintptr_t>(address) % bytes == 0, "global memory is misaligned");
  if (access == Access::Read) {
    running->traffic.bytes_read += static_cast<std::int64_t>(bytes);
  } else {
    running->note_write(std::bit_cast<std::uintptr_t>(address), bytes, access == Access::Atomic);
  }
  return host;
}

void* this_thread::shared(int offset, std::size_t bytes) { return running->shared(offset, bytes); }

void this_thread::start_copy(int offset, const void* source, bool read) {
  std::memset(running->shared(offset, kCopyBytes), kPoison, kCopyBytes);
  own().copies.push_back({offset, read ? global(source, kCopyBytes, Access::Read) : nullptr});
}

void this_thread::wait_for_copies() {
  for (const auto& [offset, source] : own().copies) {
    char* target = running->shared(offset, kCopyBytes);
    source != nullptr ? std::memcpy(target, source, kCopyBytes)
                      : std::memset(target, 0, kCopyBytes);
  }
  own().has_unpublished_copies |= !own().copies.empty();
  own().copies.clear();
}

bool this_thread::in_all_threads(bool holds) {
  own().vote = holds;
  running->pause(Stop::BlockVote);
  return running->all_vote;
}

void this_thread::publish_shared() { own().has_unpublished_copies = false; }

void this_thread::start_product(const GroupProduct& product) {
  own().products.push_back(product);
  ++own().products_so_far;
}

void this_thread::end_products() { own().batch_ends.push_back(own().products.size()); }

void this_thread::wait_for_products(int left_running) {
  Pending& all = own();
  for (; std::ssize(all.batch_ends) > left_running; all.batch_ends.erase(all.batch_ends.begin())) {
    for (; all.finished < all.batch_ends.front(); ++all.finished) {
      running->pause(Stop::GroupProduct);
    }
  }
  if (all.finished == all.products.size()) {
    all.products.clear();
    all.finished = 0;
  }
}

}  // namespace headwise::emulator
