// ICU tells the encoding, and iconv converts. ICU's tables differ from iconv's for Shift JIS and
// others, and a stored run resumes only on the very same characters.
#include "text/decoder.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <iconv.h>
#include <unicode/ucnv.h>
#include <unicode/ucsdet.h>

#include <bit>
#include <cerrno>
#include <cstring>
#include <span>

#include "io/files.h"
#include "text/unicode.h"

namespace headwise::text {
namespace {

constexpr const char* kAdvice = "save it as UTF-8, or name its encoding with --encoding";

/// ICU's likeliest encoding that it is fairly sure of. Any bytes are valid in most older ones, so
/// Unicode's come first.
std::string detected_encoding(const std::string& source, std::string_view start) {
  constexpr std::int32_t kFairlySure = 30;
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUCharsetDetectorPointer detector(ucsdet_open(&status));
  ucsdet_setText(detector.getAlias(), start.data(), start.size(), &status);
  std::int32_t count = 0;
  const UCharsetMatch** matches = ucsdet_detectAll(detector.getAlias(), &count, &status);
  std::string older;
  for (const UCharsetMatch* match : std::span(matches, count)) {
    std::string name = ucsdet_getName(match, &status);
    const bool is_sure = ucsdet_getConfidence(match, &status) >= kFairlySure;
    if (name == "UTF-8" || (is_sure && name.starts_with("UTF"))) {
      return name;
    }
    older = older.empty() && is_sure ? name : older;
  }
  if (older.empty()) {
    return "UTF-8";
  }
  older = older == "ISO-8859-1" ? "windows-1252" : older;  // which adds quotes and dashes to it
  TORCH_WARN(source, " is read as ", older, "; if that is wrong, ", kAdvice);
  return older;
}

std::string encoding_of(const std::string& source, std::string_view start,
                        const std::string& given) {
  UErrorCode status = U_ZERO_ERROR;
  const char* marked = ucnv_detectUnicodeSignature(start.data(), start.size(), nullptr, &status);
  // The signatures of UTF-7 and other rare encodings can also be the start of a plain text.
  if (marked != nullptr && std::string_view(marked).starts_with("UTF-") && marked[4] != '7') {
    return marked;
  }
  if (given.empty()) {
    return detected_encoding(source, start);
  }
  return ucnv_compareNames(given.c_str(), "utf-8-sig") == 0 ? "UTF-8" : given;
}

/// ICU knows more spellings of a name than iconv does, such as "latin-1".
iconv_t open_converter(const std::string& encoding) {
  UErrorCode status = U_ZERO_ERROR;
  for (const char* name :
       {encoding.c_str(), ucnv_getStandardName(encoding.c_str(), "MIME", &status)}) {
    const char* code_points = std::endian::native == std::endian::little ? "UTF-32LE" : "UTF-32BE";
    iconv_t converter = iconv_open(code_points, name != nullptr ? name : "unknown");
    if (std::bit_cast<std::intptr_t>(converter) != -1) {
      return converter;
    }
  }
  TORCH_CHECK(false, "the encoding '", encoding, "' is unknown; `iconv --list` shows the names");
}

/// Drops a byte order mark, and turns line ends into '\n'. `previous` is 0 at the start of a text.
std::u32string_view tidied(std::span<char32_t> characters, char32_t& previous) {
  char32_t* kept = characters.data();
  for (const char32_t c : characters) {
    if ((c != U'\uFEFF' || previous != 0) && (c != '\n' || previous != '\r')) {
      *kept++ = c == '\r' ? U'\n' : c;
    }
    previous = c;
  }
  return {characters.data(), kept};
}

}  // namespace

void decode(const std::function<std::string_view()>& next_piece, const std::string& source,
            const std::string& encoding, BadBytes bad_bytes,
            const std::function<void(std::u32string_view)>& on_characters) {
  std::string bytes(next_piece());  // not yet converted
  const std::string name = encoding_of(source, bytes, encoding);
  const std::shared_ptr<void> converter(open_converter(name), iconv_close);
  std::u32string characters;
  char32_t previous = 0;
  for (std::uint64_t offset = 0; !bytes.empty();) {
    const std::string_view next = next_piece();
    constexpr std::size_t kMostPerByte = 4;  // one byte of TSCII can stand for four code points
    characters.resize(kMostPerByte * (bytes.size() + 1));
    char* in = bytes.data();
    char* out = reinterpret_cast<char*>(characters.data());
    std::size_t left = bytes.size();
    std::size_t room = characters.size() * sizeof(char32_t);
    while (iconv(converter.get(), &in, &left, &out, &room) == SIZE_MAX &&
           (errno != EINVAL || next.empty())) {
      const char* how = errno == EINVAL ? ", where it ends inside a character; " : "; ";
      TORCH_CHECK(bad_bytes == BadBytes::Replaced, source, " is binary, or is not valid ", name,
                  " at byte offset ", offset + bytes.size() - left, how, kAdvice);
      std::memcpy(out, U"\uFFFD", sizeof(char32_t));
      std::tie(in, left, out, room) = std::tuple(in + 1, left - 1, out + 4, room - 4);
    }
    if (next.empty()) {  // some encodings hold a letter back in case an accent follows
      iconv(converter.get(), nullptr, nullptr, &out, &room);
    }
    const std::span converted(characters.data(), characters.size() - room / sizeof(char32_t));
    TORCH_CHECK(std::ranges::find(converted, 0) == converted.end(), source, " is binary: as ", name,
                " it has a zero character; if it is text, ", kAdvice);
    on_characters(tidied(converted, previous));
    offset += bytes.size() - left;
    bytes.erase(0, bytes.size() - left).append(next);
  }
}

std::string decode_file(std::string_view bytes, const std::string& source,
                        const std::string& encoding, BadBytes bad_bytes) {
  const auto next_piece = [&] {
    const std::size_t size = std::min(bytes.size(), kPieceBytes);
    return std::exchange(bytes, bytes.substr(size)).substr(0, size);
  };
  std::string text;
  decode(next_piece, source, encoding, bad_bytes,
         [&](std::u32string_view characters) { text += to_utf8(characters); });
  return text;
}

std::string read_text_file(const std::filesystem::path& path, std::uint64_t most_bytes) {
  std::string text = decode_file(io::File(path, O_RDONLY).read_all(most_bytes), path.string());
  TORCH_CHECK(!text.empty(), path.string(), " is empty");
  return text;
}

}  // namespace headwise::text
