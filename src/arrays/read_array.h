// Small arrays of numbers, as people type and save them. docs/attend.md states the rules.
#pragma once

#include <ATen/core/Tensor.h>

#include "io/json.h"

namespace headwise::arrays {

struct TableOptions {
  char separator = 0;
  std::int64_t skip = -1;    // lines above the first row
  std::int64_t labels = -1;  // columns before the first number
  std::string encoding;
};

struct Array {
  at::Tensor values;                // float64
  std::vector<std::string> labels;  // of a table's rows
  std::vector<std::string> notes;   // on what was left out
  std::string file;                 // empty if the numbers were typed
  bool is_table = false;
};

/// The array that `argument` gives: "FILE", "FILE:NAME", or numbers such as "1,0;0,1".
/// From a file of several arrays it takes NAME, or else the one called `role`.
Array read_array(const std::string& argument, const std::string& role,
                 const TableOptions& options = {});

/// Each throws, naming `source` and the place of the fault.
Array parse_inline(std::string_view typed, const std::string& source);
Array parse_table(std::string_view text, const std::string& source,
                  const TableOptions& options = {});
at::Tensor parse_npy(std::string_view bytes, const std::string& source);
/// What `std::cout << tensor` prints; or undefined if `text` is not that.
at::Tensor parse_printed_tensor(std::string_view text, const std::string& source);
/// The lists that Python code or its output has, by name; or null if `text` is not of that kind.
io::Json parse_lists(std::string_view text, const std::string& source,
                     std::vector<std::string>& notes);
/// All of `text` as a number: "inf", "nan", "true" and "false" too.
std::optional<double> parse_number(std::string text);
/// From digits, commas, spaces and Python 2's "L". A size that overflows is left at 0.
std::vector<std::int64_t> sizes_in(const std::string& shape);
/// With full-width digits, wide spaces, and every dash in their ASCII forms.
std::string with_plain_numbers(std::string_view text);

}  // namespace headwise::arrays
