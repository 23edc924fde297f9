// headwise's training loop, with checkpoints and resume, on a model and data of your own.
#include <headwise/headwise.h>
#include <headwise/train/trainer.h>

#include <iostream>

int main(int argc, char** argv) {
  headwise::MultiHeadAttention model(16, 4);
  const auto loss = [&](std::int64_t /*batch*/) {
    const torch::Tensor x = torch::randn({32, 10, 16});
    return torch::mse_loss(model(x), x.mean(1, /*keepdim=*/true).expand_as(x));
  };
  headwise::Trainer trainer({.model = model.ptr(), .loss = loss},
                            {.steps = 300, .learning_rate = 0.01, .warmup = 20},
                            {.directory = argc > 1 ? argv[1] : "runs/own-model"});
  trainer.run();
  std::cout << "loss " << trainer.history().back().loss << '\n';
  return trainer.history().back().loss < 0.01 ? 0 : 1;
}
