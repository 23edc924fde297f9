#include "text/encoding.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <iconv.h>

#include <bit>
#include <cerrno>
#include <span>

#include "io/files.h"
#include "text/unicode.h"

namespace headwise::text {
namespace {

std::string encoding_of(std::string_view start, const std::string& given) {
  using namespace std::string_view_literals;
  for (const auto& [mark, name] : {std::pair{"\xEF\xBB\xBF"sv, "UTF-8"},
                                   {"\xFF\xFE\0\0"sv, "UTF-32LE"},
                                   {"\0\0\xFE\xFF"sv, "UTF-32BE"},
                                   {"\xFF\xFE"sv, "UTF-16LE"},
                                   {"\xFE\xFF"sv, "UTF-16BE"}}) {
    if (start.starts_with(mark)) {
      return name;
    }
  }
  const std::string name = given == "latin-1" ? "latin1" : given;  // two are Python's spellings
  return name.empty() || name == "utf-8-sig" ? "UTF-8" : name;
}

/// Throws if `start` begins a file of a format that is not text, with a command that converts it.
void refuse_if_packed(std::string_view start, const std::string& source) {
  const auto by_pandas = [](const char* format) {
    return c10::str("python -c 'import pandas, sys; f = sys.argv[1]; pandas.read_", format,
                    R"((f).to_csv(f + ".csv", index=False, mode="x")')");
  };
  std::string escaped = source;
  c10::ReplaceAll(escaped, "'", R"('\'')");
  for (const auto& [magic, name, command] :
       {std::tuple{"PAR1", "Parquet", by_pandas("parquet")},
        {"ARROW1", "Arrow or Feather", by_pandas("feather")},
        {"PK\3\4", "a zip archive, such as Excel's .xlsx", by_pandas("excel")},
        {"\xD0\xCF\x11\xE0", "Excel's .xls", by_pandas("excel")},
        {"\x1F\x8B", "compressed by gzip", "gzip -dk --"},
        {"BZh", "compressed by bzip2", "bzip2 -dk --"},
        {"\xFD\x37zXZ", "compressed by xz", "xz -dk --"},
        {"\x28\xB5\x2F\xFD", "compressed by zstd", "zstd -d --"}}) {
    TORCH_CHECK(!start.starts_with(magic), source, " is ", name, ". This converts it:\n  ", command,
                " '", escaped, "'");
  }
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
            const std::string& encoding,
            const std::function<void(std::u32string_view)>& on_characters) {
  std::string bytes(next_piece());  // not yet converted
  const std::string start = bytes.substr(0, 8);
  const std::string name = encoding_of(start, encoding);
  iconv_t opened = iconv_open(std::endian::native == std::endian::little ? "UTF-32LE" : "UTF-32BE",
                              name.c_str());
  TORCH_CHECK(std::bit_cast<std::intptr_t>(opened) != -1, "the encoding '", name,
              "' is unknown; `iconv --list` shows the names");
  const std::shared_ptr<void> converter(opened, iconv_close);
  std::u32string characters;
  char32_t previous = 0;
  for (std::int64_t line = 1; !bytes.empty();) {
    const std::string_view next = next_piece();
    constexpr std::size_t kMostPerByte = 4;  // one byte of TSCII can stand for four code points
    characters.resize(kMostPerByte * (bytes.size() + 1));
    char* in = bytes.data();
    char* out = reinterpret_cast<char*>(characters.data());
    std::size_t left = bytes.size();
    std::size_t room = characters.size() * sizeof(char32_t);
    const bool is_valid =
        iconv(opened, &in, &left, &out, &room) != SIZE_MAX || (errno == EINVAL && !next.empty());
    if (next.empty()) {  // some encodings hold a letter back in case an accent follows
      iconv(opened, nullptr, nullptr, &out, &room);
    }
    const std::u32string_view text =
        tidied({characters.data(), characters.size() - room / sizeof(char32_t)}, previous);
    const std::size_t zero = text.find(U'\0');
    line += std::ranges::count(text.substr(0, zero), U'\n');
    if (!is_valid || zero != std::u32string_view::npos) {
      refuse_if_packed(start, source);
      TORCH_CHECK(false, source, ", line ", line, ": this is binary, or is not valid ", name,
                  "; save it as UTF-8",
                  encoding == "UTF-8" ? "" : ", or name its encoding, as in --encoding cp1252");
    }
    on_characters(text);
    bytes.erase(0, bytes.size() - left).append(next);
  }
}

std::string decode_file(std::string_view bytes, const std::string& source,
                        const std::string& encoding) {
  std::string text;
  text.reserve(bytes.size());
  const auto next_piece = [&] {
    const std::size_t size = std::min(bytes.size(), kPieceBytes);
    return std::exchange(bytes, bytes.substr(size)).substr(0, size);
  };
  decode(next_piece, source, encoding,
         [&](std::u32string_view characters) { text += to_utf8(characters); });
  return text;
}

std::string read_text_file(const std::filesystem::path& path, std::uint64_t most_bytes) {
  std::string text = decode_file(io::File(path, O_RDONLY).read_all(most_bytes), path, "UTF-8");
  TORCH_CHECK(!text.empty(), path.string(), " is empty");
  return text;
}

}  // namespace headwise::text
