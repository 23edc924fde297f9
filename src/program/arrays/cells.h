// Cuts the text of a table into lines of cells.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace headwise::arrays {

struct Line {
  std::int64_t number;  // from 1
  std::vector<std::string> cells;
};

/// A `delimiter` of ' ' stands for any run of blanks. Cells lose their quotes and the blanks
/// around them. A line keeps no empty cells at its end, and is left out if it has no others,
/// or is a '#' comment.
std::vector<Line> split_into_cells(std::string_view text, char delimiter);

/// The delimiter that the table's last line shows, or that a first line "sep=;" names.
char delimiter_of(std::string_view text);

}  // namespace headwise::arrays
