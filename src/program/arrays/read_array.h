// Small arrays of numbers, as people type and save them. docs/attend.md lists the forms.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>
#include <vector>

namespace headwise::arrays {

/// For working by hand, and so far above any real use.
constexpr std::uint64_t kLargestArrayFile = 64 << 20;

using Labels = std::vector<std::string>;

/// The float64 array that `argument` gives: "FILE", "FILE:NAME", or numbers such as "1,0;0,1".
/// From a file of several arrays it takes NAME, or else the one called `role`.
/// A table's row labels, if it has any, go into `labels`.
at::Tensor read_array(const std::string& argument, const std::string& role,
                      Labels* labels = nullptr);

/// Each throws, naming `source` and the place of the fault.
at::Tensor parse_inline(std::string_view text, const std::string& source);
at::Tensor parse_table(std::string_view text, const std::string& source, Labels* labels = nullptr);
at::Tensor parse_npy(std::string_view bytes, const std::string& source);

}  // namespace headwise::arrays
