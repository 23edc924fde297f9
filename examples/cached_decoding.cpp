// A prompt in one call, then a token at a time: the cache gives what one full pass gives.
#include <headwise/headwise.h>

#include <iostream>

int main() {
  headwise::MultiHeadAttention attention(
      headwise::MultiHeadAttentionOptions(64, 8).num_kv_heads(2).rotary(headwise::RotaryOptions()));
  const auto causal = headwise::AttentionOptions().causal(true);
  const torch::NoGradGuard no_grad;
  const torch::Tensor x = torch::randn({1, 20, 64});

  headwise::KeyValueCache cache = attention->make_cache({/*batch=*/1, /*capacity=*/20});
  std::vector<torch::Tensor> outputs{attention(x.slice(1, 0, 12), cache, causal)};
  while (cache.length() < 20) {
    outputs.push_back(attention(x.narrow(1, cache.length(), 1), cache, causal));
  }

  const auto difference = (torch::cat(outputs, 1) - attention(x, causal)).abs().max().item<float>();
  std::cout << "largest difference from the full pass: " << difference << '\n';
  return difference < 1e-5 ? 0 : 1;
}
