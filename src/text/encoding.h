// Bytes to text. They are UTF-8, unless a byte order mark or else the user names another encoding.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace headwise::text {

/// Large enough to be efficient, and small enough to stay in the cache.
constexpr std::size_t kPieceBytes = 1 << 18;

/// Decodes pieces up to the first empty one, with every kind of line end as '\n'.
void decode(const std::function<std::string_view()>& next_piece, const std::string& source,
            const std::string& encoding,
            const std::function<void(std::u32string_view)>& on_characters);

/// A whole file's bytes as UTF-8.
std::string decode_file(std::string_view bytes, const std::string& source,
                        const std::string& encoding);

/// The same for a file that must be UTF-8. Throws past `most_bytes`.
std::string read_text_file(const std::filesystem::path& path, std::uint64_t most_bytes);

}  // namespace headwise::text
