#include "headwise/train/process_group.h"

#include <ATen/ATen.h>

#include "ops/seeds.h"
#include "train/ranks/ranks.h"

namespace headwise {

ProcessGroup::ProcessGroup() : ranks_(train::Ranks::joined()) {}

std::int64_t ProcessGroup::rank() const { return ranks_->rank(); }

std::int64_t ProcessGroup::count() const { return ranks_->count(); }

void ProcessGroup::broadcast_parameters(const torch::nn::Module& model) const {
  ranks_->broadcast(model.parameters());
  ranks_->broadcast(model.buffers());
}

void ProcessGroup::average_gradients(const torch::nn::Module& model) const {
  ranks_->sum_gradients(model, /*loss=*/{}, 1 / static_cast<double>(count()));
}

at::Tensor ProcessGroup::sum(const at::Tensor& values) const {
  at::Tensor total = values.detach().clone();
  ranks_->sum({total});
  return total;
}

at::Tensor ProcessGroup::share_of(const at::Tensor& rows) const {
  return rows.tensor_split(count())[rank()];
}

at::Tensor ProcessGroup::with_own_seed(std::int64_t batch, at::Device device,
                                       const std::function<at::Tensor()>& work) const {
  if (count() == 1) {
    return work();
  }
  const auto put_back = ops::restoring_generators(device);
  const auto seed =
      static_cast<std::int64_t>(at::globalContext().defaultGenerator(device).current_seed());
  ops::seed_generators(device, {seed, seed >> 32, batch, rank()});
  return work();
}

}  // namespace headwise
