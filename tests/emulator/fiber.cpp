#include "emulator/fiber.h"

#include <ucontext.h>

// AddressSanitizer would take a jump for the end of all the frames below it.
#define HEADWISE_SWITCHES_STACKS __attribute__((noinline, no_sanitize("address")))

namespace headwise::emulator {
namespace {

constexpr std::size_t kStackBytes = 96 << 10;
thread_local const std::function<void()>* starting_body = nullptr;

HEADWISE_SWITCHES_STACKS void jump_to(void** target) { __builtin_longjmp(target, 1); }

}  // namespace

Fiber::Fiber(std::function<void()> body)
    : body_(std::move(body)), stack_(std::make_unique_for_overwrite<char[]>(kStackBytes)) {}

HEADWISE_SWITCHES_STACKS void Fiber::resume() {
  if (__builtin_setjmp(outside_.data()) == 0) {
    started_ ? jump_to(inside_.data()) : start();
  }
}

HEADWISE_SWITCHES_STACKS void Fiber::pause() {
  if (__builtin_setjmp(inside_.data()) == 0) {
    jump_to(outside_.data());
  }
}

HEADWISE_SWITCHES_STACKS void Fiber::start() {
  started_ = true;
  starting_body = &body_;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack_.get(), .ss_size = kStackBytes};
  makecontext(&context, [] { (*starting_body)(); }, 0);
  setcontext(&context);
}

}  // namespace headwise::emulator
