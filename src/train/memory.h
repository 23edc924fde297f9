#pragma once

#include <string>

namespace headwise::train {

/// Throws, naming `what` and both amounts, if `bytes` is more than this process could ever get:
/// the machine's memory, or a lower limit on its container or address space.
void check_fits_in_memory(double bytes, const std::string& what, const std::string& advice);

}  // namespace headwise::train
