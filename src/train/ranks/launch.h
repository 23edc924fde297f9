#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace headwise::train {

/// What torchrun's environment says. Without it, the process is alone.
struct Launch {
  bool is_under_torchrun = false;
  std::int64_t rank = 0;
  std::int64_t count = 1;

  // Where the ranks find one another.
  std::string store_host;
  std::uint16_t store_port = 0;
  bool serves_store = false;

  /// How long a rank waits for another.
  std::chrono::seconds timeout{120};

  /// Throws if a variable is missing or is not valid.
  static Launch from_environment();
};

/// The process's number among those on its machine. Where no launcher gives one, as with one
/// container for each GPU, it is 0.
std::int64_t local_rank();

}  // namespace headwise::train
