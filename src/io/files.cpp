#include "io/files.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>
#include <set>
#include <system_error>

namespace headwise::io {
namespace {

/// The file that `path` names. A link keeps pointing at it, and it is replaced where it lies.
std::filesystem::path replaceable_target(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::path target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path), error);
  TORCH_CHECK(!error, "cannot write ", path.string(), ": ", error.message());
  const std::filesystem::file_status old = std::filesystem::status(target, error);
  TORCH_CHECK(!std::filesystem::exists(old) || std::filesystem::is_regular_file(old),
              "cannot write ", path.string(), ": it is not a regular file");
  TORCH_CHECK(std::filesystem::is_directory(target.parent_path(), error), "cannot write ",
              path.string(), ": its folder does not exist");
  return target;
}

std::filesystem::path unfinished_beside(const std::filesystem::path& target) {
  return c10::str(target.string(), ".", std::random_device()(), kUnfinished);
}

}  // namespace

File::File(std::filesystem::path path, int flags, int mode)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, mode)) {
  check(descriptor_ >= 0, "open");
}

File::File() : path_("standard input"), descriptor_(::dup(STDIN_FILENO)) {
  check(descriptor_ >= 0, "open");
}

File::~File() { ::close(descriptor_); }

std::uint64_t File::size() const {
  struct stat status{};
  check(::fstat(descriptor_, &status) == 0, "read");
  return status.st_size;
}

bool File::is_public() const {
  struct stat status{};
  check(::fstat(descriptor_, &status) == 0, "read");
  return S_ISREG(status.st_mode) && (status.st_mode & S_IROTH) != 0;
}

std::size_t File::read(std::span<char> into) {
  std::size_t done = 0;
  while (done < into.size()) {
    const ssize_t count = ::read(descriptor_, into.data() + done, into.size() - done);
    check(count >= 0 || errno == EINTR, "read");
    if (count == 0) {
      break;
    }
    done += std::max<ssize_t>(count, 0);
  }
  return done;
}

std::string File::read_all(std::uint64_t most_bytes) {
  constexpr std::size_t kStep = 1 << 16;
  std::string bytes;
  for (std::size_t room = size() + 1; true; room = kStep) {
    TORCH_CHECK(std::max<std::uint64_t>(size(), bytes.size()) <= most_bytes, path_.string(),
                " is larger than the limit of ", most_bytes, " bytes");
    const std::size_t before = bytes.size();
    bytes.resize(before + room);
    bytes.resize(before + read({&bytes[before], room}));
    if (bytes.size() < before + room) {
      return bytes;
    }
  }
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    check(count >= 0 || errno == EINTR, "write");
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

// Some file systems cannot sync a folder, and say so with EINVAL.
void File::sync() { check(::fsync(descriptor_) == 0 || errno == EINVAL, "write"); }

void File::check(bool succeeded, const char* action) const {
  const int reason = errno;
  TORCH_CHECK(succeeded, "cannot ", action, " ", path_.string(), ": ",
              std::generic_category().message(reason));
}

void check_writable(const std::filesystem::path& path) {
  const std::filesystem::path trial = unfinished_beside(replaceable_target(path));
  const bool is_made = std::ofstream(trial).is_open();
  const int reason = errno;
  TORCH_CHECK(is_made, "cannot write ", path.string(), ": ",
              std::generic_category().message(reason));
  std::filesystem::remove(trial);
}

void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> parts,
                      Readers readers) {
  const std::filesystem::path target = replaceable_target(path);
  const std::filesystem::path unfinished = unfinished_beside(target);
  std::error_code error;
  const std::filesystem::file_status old = std::filesystem::status(target, error);
  const bool inherits = readers == Readers::Usual && std::filesystem::exists(old);
  File file(unfinished, O_WRONLY | O_CREAT | O_EXCL,
            inherits || readers == Readers::Owner ? 0600 : 0666);
  try {
    if (inherits) {
      std::filesystem::permissions(unfinished, old.permissions(), error);
    }
    for (const std::string_view part : parts) {
      file.write(part);
    }
    file.sync();
    std::filesystem::rename(unfinished, target, error);
    TORCH_CHECK(!error, "cannot write ", path.string(), ": ", error.message());
  } catch (...) {
    std::filesystem::remove(unfinished, error);
    throw;
  }
  File(target.parent_path(), O_RDONLY).sync();
}

std::vector<std::filesystem::path> files_below(
    const std::filesystem::path& root,
    const std::function<bool(const std::filesystem::path&)>& is_left_out) {
  std::vector<std::filesystem::path> files;
  std::set<std::filesystem::path> seen;
  for (std::set<std::pair<bool, std::filesystem::path>> waiting{{false, root}}; !waiting.empty();) {
    const std::filesystem::path folder = waiting.extract(waiting.begin()).value().second;
    if (!seen.insert(std::filesystem::canonical(folder)).second) {
      continue;
    }
    for (const std::filesystem::directory_entry& entry :
         std::filesystem::directory_iterator(folder)) {
      if (entry.path().filename().string().starts_with('.') ||
          (is_left_out && is_left_out(entry))) {
        continue;
      }
      if (entry.is_directory()) {
        waiting.emplace(entry.is_symlink(), entry);
      } else if (entry.is_regular_file()) {
        files.push_back(entry);
      }
    }
  }
  std::ranges::sort(files);
  return files;
}

void remove_unfinished_writes(const std::filesystem::path& folder) {
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() == kUnfinished) {
      std::filesystem::remove_all(entry.path());
    }
  }
}

}  // namespace headwise::io
