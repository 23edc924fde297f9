#include "emulator/fiber.h"

#include <ucontext.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

// AddressSanitizer would take a jump for the end of all the frames below it.
#define HEADWISE_SWITCHES_STACKS __attribute__((noinline, no_sanitize("address")))

namespace headwise::emulator {
namespace {

constexpr std::size_t kStackBytes = 96 << 10;
thread_local Fiber* starting = nullptr;

// AddressSanitizer must know the stack in use, to forget the frames that an exception unwinds.
#ifdef __SANITIZE_ADDRESS__
constexpr auto kLeave = __sanitizer_start_switch_fiber;
constexpr auto kArrive = __sanitizer_finish_switch_fiber;
#else
constexpr auto kLeave = [](auto... /*stacks*/) {};
constexpr auto kArrive = kLeave;
#endif

HEADWISE_SWITCHES_STACKS void jump_to(void** target) { __builtin_longjmp(target, 1); }

}  // namespace

Fiber::Fiber(std::function<void()> body)
    : body_(std::move(body)), stack_(std::make_unique_for_overwrite<char[]>(kStackBytes)) {}

HEADWISE_SWITCHES_STACKS void Fiber::resume() {
  void* frames = nullptr;
  kLeave(&frames, stack_.get(), kStackBytes);
  if (__builtin_setjmp(outside_.data()) == 0) {
    started_ ? jump_to(inside_.data()) : start();
  }
  kArrive(frames, nullptr, nullptr);
}

HEADWISE_SWITCHES_STACKS void Fiber::pause() {
  void* frames = nullptr;
  kLeave(&frames, outer_stack_, outer_bytes_);
  if (__builtin_setjmp(inside_.data()) == 0) {
    jump_to(outside_.data());
  }
  kArrive(frames, &outer_stack_, &outer_bytes_);
}

HEADWISE_SWITCHES_STACKS void Fiber::start() {
  started_ = true;
  starting = this;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack_.get(), .ss_size = kStackBytes};
  const auto enter = [] {
    kArrive(nullptr, &starting->outer_stack_, &starting->outer_bytes_);
    starting->body_();
  };
  makecontext(&context, enter, 0);
  setcontext(&context);
}

}  // namespace headwise::emulator
