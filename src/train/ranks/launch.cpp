#include "train/ranks/launch.h"

#include <c10/util/Exception.h>
#include <c10/util/env.h>

#include <charconv>

namespace headwise::train {
namespace {

constexpr std::int64_t kMost = 1 << 20;

std::string variable(const char* name) {
  std::string text = c10::utils::get_env(name).value_or("");
  TORCH_CHECK(!text.empty(), "the environment has WORLD_SIZE, but no ", name,
              "; start the processes with torchrun, or unset WORLD_SIZE");
  return text;
}

std::int64_t whole_variable(const char* name, std::int64_t least, std::int64_t most) {
  const std::string text = variable(name);
  std::int64_t value = -1;
  const char* const end = std::from_chars(text.data(), text.data() + text.size(), value).ptr;
  TORCH_CHECK(*end == '\0' && value >= least && value <= most, name,
              " must be a whole number from ", least, " to ", most, ", but is '", text, "'");
  return value;
}

}  // namespace

Launch Launch::from_environment() {
  Launch launch;
  launch.count = c10::utils::has_env("WORLD_SIZE") ? whole_variable("WORLD_SIZE", 1, kMost) : 1;
  launch.is_under_torchrun = launch.count > 1 || c10::utils::has_env("TORCHELASTIC_RUN_ID");
  if (!launch.is_under_torchrun) {
    return launch;
  }
  launch.rank = whole_variable("RANK", 0, launch.count - 1);
  launch.store_host = variable("MASTER_ADDR");
  launch.store_port = static_cast<std::uint16_t>(whole_variable("MASTER_PORT", 1, UINT16_MAX));
  launch.serves_store =
      launch.rank == 0 && c10::utils::get_env("TORCHELASTIC_USE_AGENT_STORE") != "True";
  if (c10::utils::has_env("HEADWISE_RANK_TIMEOUT")) {
    launch.timeout = std::chrono::seconds(whole_variable("HEADWISE_RANK_TIMEOUT", 1, kMost));
  }
  return launch;
}

std::int64_t local_rank() {
  const bool is_given = c10::utils::has_env("WORLD_SIZE") && c10::utils::has_env("LOCAL_RANK");
  return is_given ? whole_variable("LOCAL_RANK", 0, whole_variable("WORLD_SIZE", 1, kMost) - 1) : 0;
}

}  // namespace headwise::train
