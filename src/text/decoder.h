// Bytes in any encoding to code points, and code points to UTF-8.
#pragma once

#include <iconv.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace headwise::text {

/// Large enough to be efficient, and small enough to stay in the cache.
constexpr std::size_t kPieceBytes = 1 << 18;

/// Decodes a text a piece at a time, and turns every kind of line end into '\n'.
class Decoder {
 public:
  /// `start` is the text's first bytes, which decide its encoding as `read_corpus` describes.
  /// `source` names the text in errors, and `advice` ends the one for a wrong encoding.
  Decoder(std::string source, std::string_view start, const std::string& encoding,
          std::string advice = "");
  ~Decoder();
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// The characters that the next `bytes` complete, valid until the next call.
  std::u32string_view decode(std::string_view bytes, bool is_last);

 private:
  std::size_t convert(bool is_last);
  std::size_t normalize(std::size_t count);

  std::string source_;
  std::string encoding_;
  std::string advice_;
  iconv_t converter_;
  std::string pending_;       // bytes not yet converted
  std::uint64_t offset_ = 0;  // of the first of them
  std::u32string characters_;
  bool at_start_ = true;
  bool after_carriage_return_ = false;
};

/// A whole file's bytes, in any encoding that needs no naming, as UTF-8.
std::string decode_file(std::string_view bytes, const std::string& source,
                        const std::string& encoding = "");

/// The same for the file at `path`. Throws past `most_bytes`.
std::string read_text_file(const std::filesystem::path& path, std::uint64_t most_bytes);

/// Exactly the code points of `text`. Throws if it is not valid UTF-8.
std::u32string from_utf8(std::string_view text, const std::string& source);
std::string to_utf8(std::u32string_view characters);

}  // namespace headwise::text
