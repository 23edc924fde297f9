// Data-parallel training under torchrun. docs/distributed.md has examples.
#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace headwise {
namespace train {
class Ranks;
}

/// The processes that torchrun started, or else this one alone. Copies, and all other groups and
/// trainers in a process, share one connection, which is for one thread at a time.
class ProcessGroup {
 public:
  /// Waits for the other processes. Throws c10::Error if one does not come, or if there are others
  /// and headwise was built without c10d.
  ProcessGroup();

  /// From 0 to `count() - 1`.
  std::int64_t rank() const;
  std::int64_t count() const;

  // Every rank must make these three calls in the same order, with tensors of the same sizes. They
  // throw c10::Error if a rank does not, has ended, or is silent for too long.

  /// Gives every rank the parameters and buffers of rank 0.
  void broadcast_parameters(const torch::nn::Module& model) const;
  /// A gradient that only some ranks have counts as zero on the others.
  void average_gradients(const torch::nn::Module& model) const;
  /// Autograd does not record it.
  at::Tensor sum(const at::Tensor& values) const;

  /// This rank's part of the first dimension. Parts differ by at most one row, and may be empty.
  at::Tensor share_of(const at::Tensor& rows) const;
  /// Runs `work` with random numbers that differ for each rank and `batch`, as dropout needs, and
  /// then puts the default generators back. A process that is alone simply runs it.
  at::Tensor with_own_seed(std::int64_t batch, at::Device device,
                           const std::function<at::Tensor()>& work) const;

 private:
  std::shared_ptr<train::Ranks> ranks_;
};

}  // namespace headwise
