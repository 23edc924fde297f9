// A function with a stack of its own, which can pause. Switching costs no system call.
#pragma once

#include <array>
#include <functional>
#include <memory>

namespace headwise::emulator {

class Fiber {
 public:
  /// `body` must neither return nor throw. A paused fiber is destroyed without unwinding.
  explicit Fiber(std::function<void()> body);

  /// Runs the body until it calls `pause`.
  void resume();
  void pause();

 private:
  using Jump = std::array<void*, 5>;

  void start();

  std::function<void()> body_;
  std::unique_ptr<char[]> stack_;
  const void* outer_stack_ = nullptr;
  std::size_t outer_bytes_ = 0;
  bool started_ = false;
  Jump inside_{};
  Jump outside_{};
};

}  // namespace headwise::emulator
