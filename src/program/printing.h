// Numbers and tables for the terminal.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

namespace headwise::program {

std::string fixed(double value, int decimals);
/// At least three significant digits, with no exponent.
std::string rounded(double value);
/// Such as "1.2e-07".
std::string scientific(double value);

/// Any bytes as valid UTF-8, with no control code left to act on the terminal.
std::string printable(std::string_view bytes);
/// The same, but for line ends and tabs.
std::string printable_lines(std::string_view text);
/// That if standard output is a terminal, and otherwise `text` as it is.
std::string for_terminal(std::string_view text);

/// The columns that `cell` takes on a terminal.
std::size_t display_width(std::string_view cell);

/// Whether standard output understands escape codes.
bool on_terminal();
int terminal_columns();

/// Rows of UTF-8 cells. The first `text_columns` are aligned left, and the others right.
void print_table(std::ostream& stream, const std::vector<std::vector<std::string>>& rows,
                 std::size_t text_columns = 1);

}  // namespace headwise::program
