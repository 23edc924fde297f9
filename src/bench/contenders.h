// Ways to compute the same multi-head self-attention, or the same encoder layer, from the same
// weights.
#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bench/comparison.h"
#include "headwise/nn/multi_head_attention.h"

namespace headwise::bench {

struct Contender {
  std::string name;
  std::shared_ptr<torch::nn::Module> module;
  /// [B,L,E] -> [B,L,E]
  std::function<at::Tensor(const at::Tensor&)> forward;
  /// After a backward pass: the gradients of W_QKV, its bias, W_O and its bias, if it is
  /// attention alone.
  std::function<std::vector<at::Tensor>()> gradients;
  std::string key;  // one of `kContenderKeys`
};

/// Each has its own copy of the weights of `source`, on its device and in its type.
Contender fused_contender(const MultiHeadAttention& source, const AttentionOptions& call);

/// The per-head and the fused form, each on the reference and then the fast backend; then
/// LibTorch's two. The first four are named by form and backend, such as "fused, flash".
std::vector<Contender> all_contenders(const MultiHeadAttention& source, std::int64_t length,
                                      bool causal);

/// A new encoder layer in each form of attention, the fused one first, and then LibTorch's.
std::vector<Contender> layer_contenders(const ModuleCase& problem);

}  // namespace headwise::bench
