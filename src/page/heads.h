// Every head's weights for one sequence, and what is shown of them.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace headwise::page {

/// Beyond these, a page gets too large for a browser.
constexpr std::int64_t kMostTokens = 1024;
constexpr std::int64_t kMostWeights = 64'000'000;

struct Heads {
  at::Tensor weights;  // float32 [layers,H,L,S], on the CPU
  std::vector<std::string> queries;
  std::vector<std::string> keys;  // empty where they are the queries

  // Only where the model was at hand:
  double loss = 0;
  at::Tensor loss_changes;  // [layers,H], when each head is switched off
  std::string part;         // "encoder", "decoder" or "cross", in a model that has parts
  at::Tensor induction;     // [layers,H], like the next; in a model that has no parts
  at::Tensor previous_token;
  at::Tensor probe;  // int64 [B,L], the tokens on which those two were measured

  /// [layers,H]: of a query's weights, in nats, averaged over the queries.
  at::Tensor entropies() const;
  /// [layers,H]: in tokens, from a query to what it attends to. Undefined for cross-attention.
  at::Tensor mean_distances() const;

  /// Tokens that are parts of one character become one: their columns are added up, and their rows
  /// averaged.
  Heads in_whole_characters() const;
};

std::string to_page(const std::vector<Heads>& parts, const std::string& title);

}  // namespace headwise::page
