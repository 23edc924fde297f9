#include "text/decoder.h"

#include <c10/util/Exception.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>

#include "io/files.h"

namespace headwise::text {
namespace {

using namespace std::string_view_literals;

constexpr const char* kCodePoints =
    std::endian::native == std::endian::little ? "UTF-32LE" : "UTF-32BE";

bool is_open(iconv_t converter) { return std::bit_cast<std::intptr_t>(converter) != -1; }

/// Converts as much of `from` as it can into `to`, and moves both on. Returns errno, or 0.
int run_iconv(iconv_t converter, std::string_view& from, char*& to, std::size_t room) {
  char* in = const_cast<char*>(from.data());  // iconv does not write to it
  std::size_t left = from.size();
  const int error = iconv(converter, &in, &left, &to, &room) == SIZE_MAX ? errno : 0;
  from.remove_prefix(from.size() - left);
  return error;
}

/// Converts all of `from` into `to`, which must be long enough, and cuts `to` to fit.
template <class String>
String transcode(std::string_view from, const char* from_name, String to, const char* to_name,
                 const std::string& source) {
  iconv_t converter = iconv_open(to_name, from_name);
  TORCH_CHECK(is_open(converter), "this system cannot convert ", from_name, " to ", to_name);
  const std::size_t bytes = from.size();
  char* const begin = reinterpret_cast<char*>(to.data());
  char* end = begin;
  const int error = run_iconv(converter, from, end, to.size() * sizeof(to[0]));
  iconv_close(converter);
  TORCH_CHECK(error == 0, source, " is not valid ", from_name, " at byte ", bytes - from.size());
  const std::size_t written = end - begin;
  to.resize(written / sizeof(to[0]));
  return to;
}

std::string choose_encoding(const std::string& source, std::string_view start,
                            const std::string& given) {
  constexpr std::array<std::pair<std::string_view, const char*>, 5> kMarks{{
      {"\xFF\xFE\0\0"sv, "UTF-32LE"},
      {"\0\0\xFE\xFF"sv, "UTF-32BE"},
      {"\xEF\xBB\xBF", "UTF-8"},
      {"\xFF\xFE", "UTF-16LE"},
      {"\xFE\xFF", "UTF-16BE"},
  }};
  for (const auto& [mark, name] : kMarks) {
    if (start.starts_with(mark)) {
      return name;
    }
  }
  if (!given.empty()) {
    std::string name = given;
    std::erase_if(name, [](char c) { return c == '-' || c == '_'; });
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    // Python's spellings of two common encodings, which iconv lacks.
    if (name == "utf8sig") {
      return "UTF-8";
    }
    return name == "latin1" ? "ISO-8859-1" : given;
  }

  // UTF-8 text has no zero bytes. In UTF-16, spaces and line ends put them all on one side.
  std::array<std::size_t, 2> zeros{};
  for (std::size_t i = 0; i < start.size(); ++i) {
    zeros[i % 2] += start[i] == '\0' ? 1 : 0;
  }
  if (zeros[0] + zeros[1] == 0) {
    return "UTF-8";
  }
  const auto [fewer, more] = std::minmax(zeros[0], zeros[1]);
  TORCH_CHECK(more >= start.size() / 16 && fewer <= more / 16, source,
              " is binary, not text: it has a zero byte at offset ", start.find('\0'),
              " (if it is UTF-16 or UTF-32, it needs a byte order mark or its encoding named)");
  return zeros[1] > zeros[0] ? "UTF-16LE" : "UTF-16BE";
}

/// Tabs, line ends, form feeds, bells, backspaces, escapes and DOS's end mark occur in text.
bool is_control(char32_t c) { return c < 7 || (c > '\r' && c < ' ' && c != 0x1a && c != 0x1b); }

}  // namespace

Decoder::Decoder(std::string source, std::string_view start, const std::string& encoding,
                 std::string advice)
    : source_(std::move(source)),
      encoding_(choose_encoding(source_, start, encoding)),
      advice_(std::move(advice)),
      converter_(iconv_open(kCodePoints, encoding_.c_str())) {
  TORCH_CHECK(is_open(converter_), "the encoding '", encoding_,
              "' is unknown; `iconv --list` shows the names");
}

Decoder::~Decoder() { iconv_close(converter_); }

std::u32string_view Decoder::decode(std::string_view bytes, bool is_last) {
  pending_ += bytes;
  const std::size_t count = normalize(convert(is_last));
  return {characters_.data(), count};
}

std::size_t Decoder::convert(bool is_last) {
  constexpr std::size_t kMostPerByte = 4;  // one byte of TSCII can stand for four code points
  characters_.resize(std::max(characters_.size(), kMostPerByte * (pending_.size() + 1)));
  char* const begin = reinterpret_cast<char*>(characters_.data());
  char* end = begin;
  std::string_view rest = pending_;
  const std::size_t room = characters_.size() * sizeof(char32_t);
  const int error = run_iconv(converter_, rest, end, room);
  offset_ += pending_.size() - rest.size();
  pending_.erase(0, pending_.size() - rest.size());
  const bool ends_mid_character = error == EINVAL;
  TORCH_CHECK(error == 0 || (ends_mid_character && !is_last), source_, " is not valid ", encoding_,
              " at byte offset ", offset_,
              ends_mid_character ? ", where it ends inside a character" : "", advice_);
  if (is_last) {  // some encodings hold a letter back in case an accent follows
    std::size_t left = room - (end - begin);
    iconv(converter_, nullptr, nullptr, &end, &left);
  }
  return (end - begin) / sizeof(char32_t);
}

std::size_t Decoder::normalize(std::size_t count) {
  char32_t* const characters = characters_.data();
  std::size_t kept = 0;
  std::size_t controls = 0;
  const std::size_t first = at_start_ && count > 0 && characters[0] == U'\uFEFF' ? 1 : 0;
  at_start_ = at_start_ && count == 0;
  for (std::size_t i = first; i < count; ++i) {
    const char32_t c = characters[i];
    if (c < ' ') {
      TORCH_CHECK(c != 0, source_, " is binary, not text: it has a zero character");
      controls += is_control(c) ? 1 : 0;
    }
    if (c != '\n' || !after_carriage_return_) {
      characters[kept++] = c == '\r' ? U'\n' : c;
    }
    after_carriage_return_ = c == '\r';
  }
  TORCH_CHECK(controls <= 2 + count / 20, source_, " is binary, not text: ", controls, " of ",
              count, " characters in a row are control codes");
  return kept;
}

std::string decode_file(std::string_view bytes, const std::string& source,
                        const std::string& encoding) {
  Decoder decoder(source, bytes.substr(0, kPieceBytes), encoding, "; save it as UTF-8");
  std::string text;
  for (std::size_t done = 0; done < bytes.size(); done += kPieceBytes) {
    text += to_utf8(
        decoder.decode(bytes.substr(done, kPieceBytes), done + kPieceBytes >= bytes.size()));
  }
  return text;
}

std::string read_text_file(const std::filesystem::path& path, std::uint64_t most_bytes) {
  std::string text = decode_file(io::File(path, O_RDONLY).read_all(most_bytes), path.string());
  TORCH_CHECK(!text.empty(), path.string(), " is empty");
  return text;
}

std::u32string from_utf8(std::string_view text, const std::string& source) {
  return transcode(text, "UTF-8", std::u32string(text.size(), 0), kCodePoints, source);
}

std::string to_utf8(std::u32string_view characters) {
  const std::string_view bytes(reinterpret_cast<const char*>(characters.data()),
                               characters.size() * sizeof(char32_t));
  return transcode(bytes, kCodePoints, std::string(bytes.size(), 0), "UTF-8", "the text");
}

}  // namespace headwise::text
