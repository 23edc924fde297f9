// Why scores are divided by sqrt(d_k). Unscaled, their spread grows with d_k, the softmax puts
// all its weight on one key, and the gradient that passes through it fades.
#include <headwise/headwise.h>

#include <cmath>
#include <cstdio>

int main() {
  torch::manual_seed(0);
  std::puts("  d_k  scaled  spread of scores  entropy of weights  gradient of scores");
  double entropy = 0;
  for (const bool scaled : {false, true}) {
    for (const int d_k : {4, 64, 512}) {
      const torch::Tensor q = torch::randn({1000, d_k});
      const torch::Tensor k = torch::randn({16, d_k});
      const torch::Tensor v = torch::randn({16, 1});
      const double scale = scaled ? 1 / std::sqrt(d_k) : 1;
      // A bias of zeros changes nothing, and its gradient is that of the scores.
      const torch::Tensor probe = torch::zeros({1000, 16}, torch::requires_grad());
      const auto options = headwise::AttentionOptions().scale(scale).bias(probe);

      headwise::attention(q, k, v, options).sum().backward();
      entropy = torch::special_entr(headwise::attention_weights(q, k, options))
                    .sum(1)
                    .mean()
                    .item<double>();
      std::printf("%5d  %6s  %16.2f  %18.2f  %18.4f\n", d_k, scaled ? "yes" : "no",
                  (q.mm(k.t()) * scale).std().item<double>(), entropy,
                  probe.grad().norm(2, 1).median().item<double>());
    }
  }
  std::printf("Equal weights on the 16 keys would have an entropy of %.2f.\n", std::log(16));
  return entropy > 2 ? 0 : 1;
}
