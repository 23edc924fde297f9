// A loop of your own, on any number of processes:
//   torchrun --no-python --nproc-per-node 2 build/examples/data_parallel
#include <headwise/headwise.h>
#include <headwise/train/process_group.h>
#include <torch/optim/adam.h>

#include <iostream>

int main() {
  const headwise::ProcessGroup group;
  torch::manual_seed(group.rank());  // so that each rank draws other data
  headwise::MultiHeadAttention model(16, 4);
  group.broadcast_parameters(*model);
  torch::optim::Adam optimizer(model->parameters(), /*lr=*/0.01);
  torch::Tensor loss;
  for (int step = 0; step < 300; ++step) {
    const torch::Tensor x = torch::randn({32, 10, 16});
    loss = torch::mse_loss(model(x), x.mean(1, /*keepdim=*/true).expand_as(x));
    optimizer.zero_grad();
    loss.backward();
    group.average_gradients(*model);
    optimizer.step();
  }
  const auto mean = (group.sum(loss) / group.count()).item<float>();
  if (group.rank() == 0) {
    std::cout << "loss " << mean << '\n';
  }
  return mean < 0.01 ? 0 : 1;
}
