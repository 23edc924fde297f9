// Reading and writing files, with errors that name the file and the system's reason.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace headwise::io {

/// The extension of a file that `write_atomically` has yet to finish.
constexpr std::string_view kUnfinished = ".headwise-partial";

/// An open file descriptor.
class File {
 public:
  /// `flags` and `mode` are those of open(2).
  File(std::filesystem::path path, int flags, int mode = 0666);
  static File standard_input() { return File(); }
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int descriptor() const { return descriptor_; }
  const std::filesystem::path& path() const { return path_; }
  std::uint64_t size() const;
  /// Whether every user may read it, which is never so for a pipe.
  bool is_public() const;

  /// Reads until `into` is full or the file ends, and returns the bytes read.
  std::size_t read(std::span<char> into);
  /// Everything up to the end, which a pipe has too. Throws past `most_bytes`.
  std::string read_all(std::uint64_t most_bytes);
  void write(std::string_view bytes);
  /// Waits until what was written is on the disk.
  void sync();

 private:
  File();

  void check(bool succeeded, const char* action) const;

  std::filesystem::path path_;
  int descriptor_;
};

/// Who may read a file that is written: as for any new file or the one replaced, or its owner
/// alone.
enum class Readers : std::uint8_t { Usual, Owner };

/// Writes `parts` one after another. Whenever the process dies or the disk fills, `path` holds
/// either all of its old content or all of the new.
void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> parts,
                      Readers readers = Readers::Usual);

inline void write_atomically(const std::filesystem::path& path, std::string_view content,
                             Readers readers = Readers::Usual) {
  write_atomically(path, {&content, 1}, readers);
}

inline bool is_same_file(const std::filesystem::path& a, const std::filesystem::path& b) {
  std::error_code one_is_absent;
  return std::filesystem::equivalent(a, b, one_is_absent);
}

/// Throws if `write_atomically` could not even start.
void check_writable(const std::filesystem::path& path);

/// The files below `root` in order of name, but for what is hidden or `is_left_out`. Links to
/// folders are followed last, and only to those not yet seen, so each is listed once.
std::vector<std::filesystem::path> files_below(
    const std::filesystem::path& root,
    const std::function<bool(const std::filesystem::path&)>& is_left_out);

/// Removes what killed calls of `write_atomically` left in `folder`. No other may be under way.
void remove_unfinished_writes(const std::filesystem::path& folder);

}  // namespace headwise::io
