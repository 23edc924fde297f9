#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace headwise::tasks {

/// Each character, word or label that a model has no token for, and how often it occurs.
using Unseen = std::map<std::string, std::int64_t>;

}  // namespace headwise::tasks
