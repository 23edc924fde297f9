#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <map>

#include "train/ranks/transport.h"

namespace headwise::train {

/// What the processes of a run do together. For one that is alone, each call does nothing.
///
/// Every exchange starts with a roll call, in which each rank says what it is about to send. So
/// ranks that are out of step get an error instead of mixed data, and a rank that stops can tell
/// the others, whichever exchange they have reached.
class Ranks {
 public:
  /// The process's connection, which lasts as long as anything holds it.
  static std::shared_ptr<Ranks> joined();
  explicit Ranks(const Launch& launch);

  std::int64_t rank() const { return rank_; }
  std::int64_t count() const { return count_; }

  /// These work in place.
  void sum(const std::vector<at::Tensor>& tensors);
  void broadcast(const std::vector<at::Tensor>& tensors);
  /// Any `loss` is summed in the same message, and all is multiplied by `scale`.
  void sum_gradients(const torch::nn::Module& model, const at::Tensor& loss, double scale = 1);

  /// Each rank's text.
  std::vector<std::string> gather(const std::string& text);
  /// Throws on every rank, naming the first whose facts differ from those of rank 0.
  void check_same(const std::map<std::string, std::string>& facts);

  /// Makes the next exchange of every other rank throw `StopTraining`.
  void announce_stop();
  /// Runs `work`, which makes an exchange after any point where it may throw `StopTraining`.
  /// Returns false on every rank if it did so on any.
  bool unless_stopped(const std::function<void()>& work);

 private:
  /// Each rank's `detail`. All must have the same `subject`.
  std::vector<std::int64_t> roll_call(std::size_t subject, std::size_t detail = 0);

  std::int64_t rank_;
  std::int64_t count_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace headwise::train
