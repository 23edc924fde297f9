// Bytes in any encoding to text. `read_corpus` says how the encoding is chosen.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace headwise::text {

/// Large enough to be efficient, and small enough to stay in the cache.
constexpr std::size_t kPieceBytes = 1 << 18;

/// What becomes of a byte that the encoding does not allow: an error, or U+FFFD.
enum class BadBytes : std::uint8_t { Refused, Replaced };

/// Decodes pieces up to the first empty one, with every kind of line end as '\n'.
void decode(const std::function<std::string_view()>& next_piece, const std::string& source,
            const std::string& encoding, BadBytes bad_bytes,
            const std::function<void(std::u32string_view)>& on_characters);

/// A whole file's bytes as UTF-8.
std::string decode_file(std::string_view bytes, const std::string& source,
                        const std::string& encoding = "", BadBytes bad_bytes = BadBytes::Refused);

/// The same for the file at `path`. Throws past `most_bytes`.
std::string read_text_file(const std::filesystem::path& path, std::uint64_t most_bytes);

}  // namespace headwise::text
