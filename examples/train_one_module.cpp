// One module learns to give each token the mean of the tokens so far.
#include <headwise/headwise.h>
#include <torch/optim/adam.h>

#include <iostream>

int main() {
  torch::manual_seed(0);
  headwise::MultiHeadAttention attention(/*d_model=*/16, /*num_heads=*/4);
  torch::optim::Adam optimizer(attention->parameters(), /*lr=*/0.01);
  torch::Tensor loss;
  for (int step = 0; step < 300; ++step) {
    const torch::Tensor x = torch::randn({32, 10, 16});  // [batch, length, d_model]
    const torch::Tensor means = x.cumsum(1) / torch::arange(1, 11).view({10, 1});
    loss = torch::mse_loss(attention(x, headwise::AttentionOptions().causal(true)), means);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
  }
  std::cout << "loss " << loss.item<float>() << '\n';
  return loss.item<float>() < 0.01 ? 0 : 1;
}
