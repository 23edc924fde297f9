#include "io/checksum.h"

#include <ATen/Parallel.h>
#include <c10/util/ConstexprCrc.h>

#include <iomanip>

namespace headwise::io {
namespace {

std::string crc_of(std::string_view bytes) {
  return c10::str(std::hex, std::setfill('0'), std::setw(16), c10::util::crc64(bytes).checksum());
}

}  // namespace

std::string checksum_of(const std::map<std::string, at::Tensor>& tensors,
                        const std::map<std::string, std::string>& metadata) {
  const std::vector<std::pair<std::string, at::Tensor>> listed(tensors.begin(), tensors.end());
  std::vector<std::string> lines(listed.size());
  at::parallel_for(0, std::ssize(listed), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      const at::Tensor tensor = listed[i].second.contiguous();
      lines[i] = listed[i].first + ' ' +
                 crc_of({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
    }
  });
  for (const auto& [key, value] : metadata) {
    if (key.starts_with("headwise.") && key != kChecksumKey) {
      lines.push_back(c10::str(key, ' ', value));
    }
  }
  return crc_of(c10::Join("\n", lines));
}

}  // namespace headwise::io
