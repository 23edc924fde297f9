// Loading LibTorch takes longer than most commands that the tests run. Preloaded into a program,
// this does so once, and then runs the program's `main` in a fork for each request on standard
// input.
//
// A request is four descriptors: the standard three, and a file with the working directory and then
// the arguments, each ended by a zero byte. The reply is the status from waitpid.
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

namespace {

using Main = int (*)(int, char**, char**);
using Descriptors = std::array<int, 4>;

Main own_main = nullptr;

bool receive(Descriptors& descriptors) {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(descriptors))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  if (recvmsg(STDIN_FILENO, &message, MSG_CMSG_CLOEXEC) <= 0) {
    return false;
  }
  std::memcpy(descriptors.data(), CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof(descriptors));
  return true;
}

[[noreturn]] void run_request(const Descriptors& descriptors) {
  constexpr unsigned kMostSeconds = 600;
  std::vector<std::string> words;
  std::ifstream request("/proc/self/fd/" + std::to_string(descriptors[3]));
  for (std::string word; std::getline(request, word, '\0');) {
    words.push_back(word);
  }
  std::vector<char*> arguments(words.size());  // with a null at the end
  for (std::size_t i = 1; i < words.size(); ++i) {
    arguments[i - 1] = words[i].data();
  }
  for (int i = 0; i < 3; ++i) {
    dup2(descriptors.at(i), i);
  }
  alarm(kMostSeconds);
  const int status = chdir(words.at(0).c_str()) == 0
                         ? own_main(static_cast<int>(words.size()) - 1, arguments.data(), environ)
                         : 127;
  std::fflush(nullptr);
  _exit(status);
}

int serve(int /*argc*/, char** /*argv*/, char** /*environment*/) {
  unsetenv("LD_PRELOAD");
  for (Descriptors descriptors{}; receive(descriptors);) {
    const pid_t child = fork();
    if (child == 0) {
      run_request(descriptors);
    }
    for (const int descriptor : descriptors) {
      close(descriptor);
    }
    int status = -1;
    waitpid(child, &status, 0);
    send(STDIN_FILENO, &status, sizeof(status), 0);
  }
  _exit(0);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): glibc's name
extern "C" int __libc_start_main(Main main, int argc, char** argv, void* init, void* fini,
                                 void* loader_fini, void* stack_end) {
  own_main = main;
  const auto start = reinterpret_cast<decltype(&__libc_start_main)>(dlsym(RTLD_NEXT, __func__));
  return start(serve, argc, argv, init, fini, loader_fini, stack_end);
}
