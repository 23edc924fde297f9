#pragma once

#include <cstddef>
#include <functional>
#include <string>

namespace headwise::os {

/// Throws unless the host has `bytes` of memory, within any limit of this container or process.
/// The message is `what`, the sizes, and then `advice`.
void check_fits_in_memory(double bytes, const std::string& what, const std::string& advice);

/// The most resident memory, in bytes, that `work` adds at any moment.
double peak_resident_bytes(const std::function<void()>& work);

/// A large block comes fresh from the system each time, and its first write would fault once for
/// every 4 KiB. Asking for huge pages, where they are not the default, spares most of that.
void prefer_huge_pages(void* start, std::size_t bytes);

/// Every training step frees and allocates the same tensors; returning them would cost page faults.
void keep_freed_memory();

}  // namespace headwise::os
